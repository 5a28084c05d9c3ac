# See docs/testing.md. The lab needs root, and installs what it needs from Debian's packages.

# One profile for everything, so that the dependencies compile once.
CARGO_FLAGS := --release --locked --workspace
TEST_FLAGS := $(CARGO_FLAGS) --config .cargo/tests.toml
# The lab itself decides how many of these scenarios run at a time.
INTEROP := cargo test $(TEST_FLAGS) --test interop -- --test-threads 32
TARGET := $(or $(CARGO_TARGET_DIR),target)
DIST := $(TARGET)/dist/ikeep
SCRIPTS = $(shell git grep -lIE '^\#!.*[/ ](ba)?sh$$' -- ':!*.rs' ':!*.md')

.PHONY: build demo test test-host test-panic test-interop test-dynamic test-outside-data test-ml-kem
.PHONY: soak soak-oldest-kernel lint dist lab
.NOTPARALLEL:

build:
	cargo build $(TEST_FLAGS) --bins --tests

demo:
	cargo build $(CARGO_FLAGS) --bin ikeep --bin demo
	$(TARGET)/release/demo

test: test-host test-panic test-interop test-dynamic

# The lab would do this at its first test.
lab:
	proto-tests/lab/setup $(or $(IKEEP_LAB_CACHE),/var/cache/ikeep-lab) openvswitch

# All that needs no ESP: unit, property and simulator tests.
test-host: build
	cargo test $(TEST_FLAGS)

test-panic: build
	cargo test $(TEST_FLAGS) --lib daemon::tests -- --ignored

# The lab's tests run the packaged binary, unless IKEEP_BIN names another. FILTER selects tests by name.
PACKAGED := $(if $(IKEEP_BIN),,dist)
test-interop test-ml-kem soak soak-oldest-kernel: export IKEEP_BIN := $(or $(IKEEP_BIN),$(abspath $(DIST)))
test-interop: $(PACKAGED) build
	$(INTEROP) $(FILTER)

# `cargo install` links to the system's C library, which must get by in the daemon's sandbox too.
test-dynamic: build
	IKEEP_BIN=$(abspath $(TARGET)/release/ikeep) $(INTEROP) daemon::names operator::commands::down standby::handover::crash \
		certificates::trust::revoked

test-outside-data: build
	cargo test $(TEST_FLAGS) --test outside_data -- --ignored

# IKEEP_STRONGSWAN_ML names the plugin that these need.
ML_KEM := strongswan_with_its_plugin
test-ml-kem: $(PACKAGED) build
	$(INTEROP) --ignored $(ML_KEM)

# The same tests at their full counts and durations.
soak: export IKEEP_SOAK := 1
soak: $(PACKAGED) test-host $(if $(FILTER),,soak-oldest-kernel)
	$(INTEROP) --include-ignored --skip $(ML_KEM) $(FILTER)

# Restarts and the standby lean hardest on the kernel, so they also run on the oldest that is supported.
soak-oldest-kernel: $(PACKAGED) build
	IKEEP_LAB_KERNEL=oldest $(INTEROP) $(or $(FILTER),instruments:: restart:: standby:: state:: accidents::)

# `--all-targets` leaves out the test programs that plain `cargo test` does not run.
CLIPPY = cargo clippy $(BENCH_FLAGS) --config .cargo/tests.toml --features ikeep-fuzz/targets
lint: export CLIPPY_CONF_DIR := $(CURDIR)/.cargo
lint:
	cargo fmt --all --check
	$(CLIPPY) --all-targets -- -D warnings
	$(CLIPPY) --test '*' -- -D warnings
	shellcheck $(SCRIPTS)

# The one static binary that the package and the image hold.
STATIC := -C target-feature=+crt-static -C link-arg=-Wl,-z,pack-relative-relocs
dist:
	cargo rustc --profile dist --locked --bin ikeep -- $(STATIC)
	$(DIST) --version

include $(wildcard *.mk */*.mk)
