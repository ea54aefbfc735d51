# Options go in BENCH, such as BENCH="--only one-caller". docs/performance.md lists them.
.PHONY: bench
bench:
	bench/install-peers
	cargo build --release --workspace
	target/release/multitrans-bench $(BENCH)
