# See docs/performance.md.

.PHONY: bench bench-build bench-docs
BENCH_FLAGS := $(CARGO_FLAGS) --features proto-tests/criterion
BENCH_TARGET := $(or $(CARGO_TARGET_DIR),target)

bench-build: dist
	cargo build $(BENCH_FLAGS) --bin bench --bench core

# PARTS selects parts by name. The tables and the chart are left in target/bench.
bench: bench-build
	IKEEP_BIN=$(BENCH_TARGET)/dist/ikeep $(BENCH_TARGET)/release/bench $(PARTS)

# Copies the last results into docs/.
bench-docs:
	$(BENCH_TARGET)/release/bench --publish
