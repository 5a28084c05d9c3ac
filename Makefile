# See docs/testing.md. The lab needs root, and installs what it needs from Debian's packages.

# One profile for everything, so that the dependencies compile once.
CARGO_FLAGS := --release --locked --workspace
# The lab itself decides how many of these scenarios run at a time.
INTEROP := cargo test $(CARGO_FLAGS) --test interop -- --test-threads 32
SCRIPTS = $(shell git grep -lIE '^\#!.*[/ ](ba)?sh$$' -- ':!*.rs' ':!*.md')

.PHONY: build demo test test-host test-panic test-interop test-outside-data soak lint dist
.NOTPARALLEL:

build:
	cargo build $(CARGO_FLAGS) --bins --test '*'

demo:
	cargo build $(CARGO_FLAGS) --bin ikeep --bin demo
	$(or $(CARGO_TARGET_DIR),target)/release/demo

test: test-host test-panic test-interop

# All that needs no ESP: unit, property and simulator tests.
test-host: build
	cargo test $(CARGO_FLAGS)

test-panic: build
	cargo test $(CARGO_FLAGS) --lib daemon::tests -- --ignored

# FILTER selects tests by name.
test-interop: build
	$(INTEROP) $(FILTER)

test-outside-data: build
	cargo test $(CARGO_FLAGS) --test outside_data -- --ignored

# The same tests at their full counts and durations.
soak: export IKEEP_SOAK := 1
soak: test-host
	$(INTEROP) --include-ignored $(FILTER)

lint:
	cargo fmt --all --check
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	cargo clippy $(CARGO_FLAGS) --test interop --test deploy --test submariner -- -D warnings
	shellcheck $(SCRIPTS)

# One static binary, target/dist/ikeep.
STATIC := -C target-feature=+crt-static -C link-arg=-Wl,-z,pack-relative-relocs,-T,$(CURDIR)/deploy/layout.ld
dist:
	cargo rustc --locked --profile dist --bin ikeep -- $(STATIC)
	$(or $(CARGO_TARGET_DIR),target)/dist/ikeep --version

include $(wildcard *.mk */*.mk)
