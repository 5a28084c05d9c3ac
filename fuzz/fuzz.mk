# `make fuzz` runs every target for FUZZ_SECONDS. The corpus and any finding are left in target/fuzz.
FUZZ_SECONDS ?= 900
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/fuzz_targets/*.rs)))

.PHONY: fuzz fuzz-build
fuzz: $(addprefix fuzz-run-,$(FUZZ_TARGETS))

fuzz-build: build
	target/release/ikeep-fuzz seed target/fuzz/corpus
	RUSTC_WORKSPACE_WRAPPER=$(CURDIR)/fuzz/instrument \
		cargo build $(CARGO_FLAGS) $(addprefix --bin ,$(FUZZ_TARGETS))

fuzz-run-%: fuzz-build
	target/release/$* -max_total_time=$(FUZZ_SECONDS) -max_len=8192 -timeout=20 -verbosity=0 \
		$(if $(CI),-seed=1) -print_final_stats=1 -artifact_prefix=target/fuzz/$*- target/fuzz/corpus/$*
