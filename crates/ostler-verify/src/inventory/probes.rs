//! Puts Ostler's probes and canary tests into a workspace. The probes themselves are in `probes/`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use ostler_sandbox::{Access, Job, Mount, Sandbox, open_untrusted, write_within};

use super::Reader;
use crate::{Result, Workspace, extension, frozen, pattern};

macro_rules! embed {
    ($($path:literal),*) => { [$(($path, include_str!(concat!("../../probes/", $path)))),*] };
}

const FILES: [(&str, &str); 11] = embed!(
    "shim.sh",
    "python/sitecustomize.py",
    "python/ostler_report.py",
    "python/ostler_pytest.py",
    "python/ostler_unittest.py",
    "node/preload.cjs",
    "node/report.cjs",
    "node/node-reporter.cjs",
    "node/jest.cjs",
    "node/vitest-reporter.mjs",
    "node/vitest-setup.mjs"
);

/// The programs that `shim.sh` stands in front of.
const SHIMMED: [&str; 6] = ["cargo", "go", "node", "python", "python3", "pytest"];

const INSIDE: &str = "/ostler/probes";

/// No test file that people write is larger.
const SOURCE_BYTES_MAX: u64 = 4 << 20;

pub(crate) struct Probes {
    /// Random, so that output written in advance cannot hold it.
    pub(super) canary: String,
    pub(super) report: PathBuf,
    pub(super) report_folders: [PathBuf; 2],
    mount: Mount,
    environment: Vec<(&'static str, String)>,
    with_canaries: BTreeSet<PathBuf>,
}

impl Probes {
    /// Changes whenever a result from an earlier Ostler could differ.
    pub fn version() -> &'static str {
        static VERSION: LazyLock<String> =
            LazyLock::new(|| ostler_git::digest(format!("{} {FILES:?}", env!("CARGO_PKG_VERSION"))));
        &VERSION
    }

    /// `paths` are the regular files of the checkout.
    pub fn install(
        sandbox: &Sandbox,
        workspace: &Workspace,
        paths: &BTreeSet<PathBuf>,
        canaries: bool,
    ) -> Result<Self> {
        let (folder, checkout) = (workspace.scratch.own("probes"), workspace.checkout.path());
        fs::create_dir_all(folder.join("bin"))?;
        for (path, text) in FILES {
            write_within(&folder, Path::new(path), &mut text.as_bytes(), 0o755)?;
        }
        for program in SHIMMED.iter().filter(|program| sandbox.which(program).is_some()) {
            std::os::unix::fs::symlink("../shim.sh", folder.join("bin").join(program))?;
        }
        let (inside, root) = (sandbox.locate(&folder, INSIDE), sandbox.workspace(checkout));
        let text = |path: PathBuf| path.display().to_string();
        let mut environment = vec![
            ("OSTLER_PROBES", text(inside.clone())),
            ("OSTLER_ROOT", text(root.clone())),
            ("OSTLER_REPORT", text(sandbox.exchange(&workspace.scratch).join("report"))),
            ("OSTLER_CANARY", if canaries { "1" } else { "" }.into()),
            ("PYTHONPATH", text(inside.join("python"))),
            ("NODE_OPTIONS", format!("--require {:?}", inside.join("node/preload.cjs"))),
            ("npm_config_update_notifier", "false".into()),
            ("CI", "true".into()),
        ];
        if sandbox.is_isolated() {
            environment.extend([("CARGO_NET_OFFLINE", "true".into()), ("GOPROXY", "off".into())]);
        }
        let mut probes = Self {
            canary: format!("ostler_canary_{:08x}", fastrand::u32(..)),
            report: workspace.scratch.exchange().join("report"),
            report_folders: [checkout.into(), workspace.scratch.temp()],
            mount: Mount::new(folder, inside, Access::Read),
            environment,
            with_canaries: BTreeSet::new(),
        };
        if canaries {
            probes.prepare_canaries(checkout, &root, paths)?;
        }
        Ok(probes)
    }

    /// Rust's canaries are swapped in by the shim while `cargo test` runs, so that a formatter never sees them.
    /// Go's come through a build overlay.
    fn prepare_canaries(&mut self, checkout: &Path, root: &Path, paths: &BTreeSet<PathBuf>) -> Result<()> {
        let (folder, mut overlay) = (&self.mount.host, serde_json::Map::new());
        let is_fixture = pattern!(r"(^|/)(ui|fixtures?|test_?data|compile.fail|snapshots|vendor)/");
        for path in paths
            .iter()
            .filter(|path| matches!(extension(path), "rs" | "go") && !is_fixture.is_match(&path.to_string_lossy()))
        {
            let planted = root.join(path).with_file_name("ostler_canary_test.go").display().to_string();
            if extension(path) == "go"
                && (!path.to_string_lossy().ends_with("_test.go") || overlay.contains_key(&planted))
            {
                continue;
            }
            let mut source = Vec::new();
            std::io::Read::read_to_end(
                &mut std::io::Read::take(open_untrusted(&checkout.join(path))?, SOURCE_BYTES_MAX),
                &mut source,
            )?;
            let text = String::from_utf8_lossy(&source);
            if extension(path) == "go" {
                let Some(package) = pattern!(r"(?m)^package \w+").find(&text).filter(|_| !text.contains("//go:build"))
                else {
                    continue;
                };
                let name = format!("canary{}.go", overlay.len());
                let test = format!(
                    "{}\n\nimport \"testing\"\n\nfunc Test_{}(t *testing.T) {{}}\n",
                    package.as_str(),
                    self.canary
                );
                fs::write(folder.join(&name), test)?;
                overlay.insert(planted, self.mount.inside.join(name).display().to_string().into());
            } else if text.contains("#[test]")
                && (source.len() as u64) < SOURCE_BYTES_MAX
                && let Some(planted) = frozen::with_canaries(&source, &self.canary)
            {
                write_within(folder, &Path::new("with-canaries").join(path), &mut &planted[..], 0o644)?;
                write_within(folder, &Path::new("originals").join(path), &mut &source[..], 0o644)?;
                self.with_canaries.insert(path.clone());
            }
        }
        if !overlay.is_empty() {
            fs::write(folder.join("overlay.json"), serde_json::json!({"Replace": overlay}).to_string())?;
        }
        Ok(())
    }

    /// The probes themselves write this file of the checkout.
    pub fn rewrites(&self, path: &Path) -> bool {
        self.with_canaries.contains(path)
    }

    pub fn attach(&self, job: &mut Job<'_>) -> Result<Reader<'_>> {
        job.mounts.push(self.mount.clone());
        job.path_first.insert(0, self.mount.inside.join("bin"));
        job.environment.extend(self.environment.iter().map(|(name, value)| (name.to_string(), value.clone())));
        write_within(self.report.parent().unwrap_or(&self.report), Path::new("report"), &mut std::io::empty(), 0o644)?;
        let (inventory, cargo, go, tap) = Default::default();
        Ok(Reader { probes: self, started: fs::metadata(&self.report)?.modified()?, inventory, cargo, go, tap })
    }
}
