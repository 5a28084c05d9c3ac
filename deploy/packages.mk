# Packages and the other files that ship. Only test-promtool is quick enough for CI.

.PHONY: deb test-packages test-promtool deny

GENERATED := target/generated
PROMTOOL := $(CURDIR)/target/prometheus/usr/bin/promtool
INSTALLED := /var/tmp/ikeep-installed

# target/debian/ikeep_*.deb. Needs `cargo install cargo-deb`.
deb: dist
	rm -rf $(GENERATED) && mkdir -p $(GENERATED)/man
	target/dist/ikeep man $(GENERATED)/man
	for shell in bash zsh fish; do target/dist/ikeep completions $$shell >$(GENERATED)/$$shell; done
	cargo deb --package ikeep --no-build --no-strip

# Installs outside the checkout in both ways, and runs the documented examples with each binary.
test-packages: deb build
	rm -rf $(INSTALLED) && mkdir $(INSTALLED)
	dpkg-deb --extract target/debian/ikeep_*.deb $(INSTALLED)/deb
	IKEEP_BIN=$(INSTALLED)/deb/usr/bin/ikeep $(INTEROP) operator::examples
	cd $(INSTALLED) && cargo install --locked --git file://$(CURDIR) --root git ikeep
	IKEEP_BIN=$(INSTALLED)/git/bin/ikeep $(INTEROP) operator::examples
	rm -rf $(INSTALLED)

# Unpacked, not installed: the package would start a Prometheus server.
$(PROMTOOL):
	mkdir -p target/prometheus
	cd target/prometheus && { apt-get download prometheus || { apt-get update -qq && apt-get download prometheus; }; }
	dpkg-deb --extract target/prometheus/prometheus_*.deb target/prometheus

test: test-promtool
test-promtool: build $(PROMTOOL)
	$(PROMTOOL) check rules deploy/alerts.yml
	PROMTOOL=$(PROMTOOL) cargo test $(CARGO_FLAGS) --lib promtool -- --ignored

# Needs `cargo install cargo-deny`.
deny:
	cargo deny check
