# `make fuzz` runs every target for FUZZ_SECONDS. The corpus and any finding are left in target/fuzz.
FUZZ_SECONDS ?= 900
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/fuzz_targets/*.rs)))

.PHONY: fuzz fuzz-seeds fuzz-build fuzz-coverage
fuzz: $(addprefix fuzz-run-,$(FUZZ_TARGETS))

# Plays each target's seeds once. It takes no instrumented build, so CI has time for it.
fuzz-seeds: build
	rm -rf target/fuzz/seeds && target/release/ikeep-fuzz seed target/fuzz/seeds
	for name in $(FUZZ_TARGETS); do target/release/ikeep-fuzz $$name target/fuzz/seeds/$$name/* || exit; done

fuzz-build: build
	target/release/ikeep-fuzz seed target/fuzz/corpus
	RUSTC_WORKSPACE_WRAPPER=$(CURDIR)/fuzz/instrument \
		cargo build $(CARGO_FLAGS) --features ikeep-fuzz/libfuzzer $(addprefix --bin ,$(FUZZ_TARGETS))

fuzz-run-%: fuzz-build
	target/release/$* -max_total_time=$(FUZZ_SECONDS) -max_len=8192 -timeout=20 -verbosity=0 \
		-entropic_scale_per_exec_time=1 \
		-print_final_stats=1 -artifact_prefix=target/fuzz/$*- target/fuzz/corpus/$*

# The lines that the corpus reaches. Needs an llvm-profdata and llvm-cov as new as rustc's LLVM.
COVERAGE := target/fuzz/coverage
fuzz-coverage:
	rm -rf $(COVERAGE)
	RUSTC_WORKSPACE_WRAPPER=$(CURDIR)/fuzz/cover cargo build $(CARGO_FLAGS) --bin ikeep-fuzz
	for name in $(FUZZ_TARGETS); do find target/fuzz/corpus/$$name -type f | \
	  LLVM_PROFILE_FILE=$(COVERAGE)/%p.profraw xargs target/release/ikeep-fuzz $$name || exit; done
	llvm-profdata merge --output $(COVERAGE)/all.profdata $(COVERAGE)/*.profraw
	for part in wire ike; do \
	  llvm-cov report --instr-profile $(COVERAGE)/all.profdata target/release/ikeep-fuzz src/$$part || exit; done
