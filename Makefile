.PHONY: build
build:
	cargo build --release --workspace

# Run it as root: without real uids most tests can only say that they were skipped.
.PHONY: test
test: lint
	cargo build --workspace --all-targets
	cargo test --workspace

.PHONY: lint
lint: test-prerequisites
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings

.PHONY: test-prerequisites
test-prerequisites:
	tests/install-packages tests/packages.txt

# Options go in BENCH, such as BENCH="--only one-caller". docs/performance.md lists them.
.PHONY: bench
bench: build
	tests/install-packages bench/packages.txt
	target/release/multitrans-bench $(BENCH)

# As root it uses accounts of its own, in a private mount namespace.
.PHONY: demo
demo:
	cargo build -p multitrans -p mlf -p multitrans-tests
	@"$${CARGO_TARGET_DIR:-target}/debug/mail-demo"
