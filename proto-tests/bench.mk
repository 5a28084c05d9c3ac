# See docs/performance.md.

.PHONY: bench bench-build bench-docs lint-bench
BENCH_FLAGS := $(CARGO_FLAGS) --features proto-tests/criterion
BENCH := cargo run $(BENCH_FLAGS) --quiet --bin bench --

bench-build: dist
	cargo build $(BENCH_FLAGS) --bin bench --bench core

# PARTS selects parts by name. The tables and the chart are left in target/bench.
bench: bench-build
	IKEEP_BIN=$(or $(CARGO_TARGET_DIR),target)/dist/ikeep $(BENCH) $(PARTS)

# Copies the last results into docs/.
bench-docs:
	$(BENCH) --publish

lint: lint-bench
lint-bench:
	cargo clippy $(BENCH_FLAGS) --bench core -- -D warnings
