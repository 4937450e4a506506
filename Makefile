TOOLS := $(CURDIR)/.tools
PROBES := crates/ostler-verify/probes
export PATH := $(TOOLS)/bin:$(PATH)

.PHONY: demo install test lint bench

demo:
	@scripts/install-tools run
	cargo run --locked --package ostler -- demo

install:
	@scripts/install-tools run
	cargo install --locked --path crates/ostler
	@test ! -e "$(TOOLS)/bin/bwrap" || echo "Ostler needs bubblewrap on PATH. Add $(TOOLS)/bin to it."

test:
	@scripts/install-tools test
	cargo test --locked --workspace

lint:
	@scripts/install-tools lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	shellcheck --external-sources --source-path=SCRIPTDIR .ci/run scripts/install-tools $$(git ls-files '*.sh')
	"$(TOOLS)/venv/bin/ruff" check --no-cache $$(git ls-files '*.py')
	"$(TOOLS)/venv/bin/ruff" format --no-cache --check $$(git ls-files '*.py')
	"$(TOOLS)/venv/bin/mypy" --strict --cache-dir "$(TOOLS)/mypy" $$(git ls-files '*.py')
	"$(TOOLS)/node/node_modules/.bin/eslint" --config "$(TOOLS)/node/eslint.config.mjs" $(PROBES)/node
	"$(TOOLS)/node/node_modules/.bin/tsc" --noEmit --strict --allowJs --checkJs --module nodenext --skipLibCheck \
		--types node --typeRoots "$(TOOLS)/node/node_modules/@types" $(PROBES)/node/*

bench:
	@scripts/install-tools test
	cargo build --locked --release --package ostler
	"$(TOOLS)/venv/bin/python" scripts/bench.py target/release/ostler
