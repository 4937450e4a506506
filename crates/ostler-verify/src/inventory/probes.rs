//! Puts Ostler's probes and canary tests into a workspace. The probes themselves are in `probes/`.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use ostler_sandbox::{Access, Job, Mount, Sandbox, open_untrusted, write_within};

use super::Reader;
use crate::{Result, Workspace, extension, file_name, frozen, pattern};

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
            ("OSTLER_ROOT", text(root)),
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
            probes.prepare_canaries(checkout, paths)?;
        }
        Ok(probes)
    }

    /// Writes the files that the shim swaps in while `cargo test` or `go test` runs.
    fn prepare_canaries(&mut self, checkout: &Path, paths: &BTreeSet<PathBuf>) -> Result<()> {
        let is_fixture = pattern!(r"(^|/)(ui|fixtures?|test_?data|compile.fail|snapshots|vendor)/");
        let may_hold_tests = |path: &&PathBuf| {
            (extension(path) == "rs" || file_name(path).ends_with("_test.go"))
                && !is_fixture.is_match(&path.to_string_lossy())
        };
        let store = |part: &str, path: &Path, mut bytes: &[u8]| {
            write_within(&self.mount.host, &Path::new(part).join(path), &mut bytes, 0o644)
        };
        for path in paths.iter().filter(may_hold_tests) {
            let mut source = Vec::new();
            open_untrusted(&checkout.join(path))?.take(SOURCE_BYTES_MAX).read_to_end(&mut source)?;
            let text = String::from_utf8_lossy(&source);
            if extension(path) == "go" {
                let Some(package) = pattern!(r"(?m)^package \w+").find(&text).filter(|_| !text.contains("//go:build"))
                else {
                    continue;
                };
                let test = format!(
                    "{}\n\nimport \"testing\"\n\nfunc Test_{}(t *testing.T) {{}}\n",
                    package.as_str(),
                    self.canary
                );
                store("with-canaries", &path.with_file_name("ostler_canary_test.go"), test.as_bytes())?;
            } else if text.contains("#[test]")
                && (source.len() as u64) < SOURCE_BYTES_MAX
                && let Some(planted) = frozen::with_canaries(&source, &self.canary)
            {
                store("with-canaries", path, &planted)?;
                store("originals", path, &source)?;
                self.with_canaries.insert(path.clone());
            }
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
