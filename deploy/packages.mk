# Packages and the other files that ship. Only test-promtool is quick enough for CI.

.PHONY: deb deb-ipsec test-packages test-promtool deny

GENERATED := target/generated
PROMTOOL := $(CURDIR)/target/tools/prometheus/usr/bin/promtool
INSTALLED := /var/tmp/ikeep-installed

# A terminal is too narrow for tables and has no links, so rows become definitions and links plain text.
FOR_MAN := 1d; /^\| (key|kind|---) \|/d; s/^\| (.*) \| (.*) \| (.*) \|$$/\1\n: \2. Default: \3.\n/; s/\[([^]]*)\]\([^)]*\)/\1/g

# target/debian/ikeep_*.deb. Needs `cargo install cargo-deb`.
deb: dist target/tools/go-md2man
	rm -rf $(GENERATED) && mkdir -p $(GENERATED)/man
	target/dist/ikeep man $(GENERATED)/man
	{ printf '# ikeep.toml 5\n\n## NAME\n\nikeep.toml - the tunnels of ikeep\n\n## DESCRIPTION\n'; sed -E '$(FOR_MAN)' docs/ikeep-toml.md; } | \
		target/tools/go-md2man/usr/bin/go-md2man >$(GENERATED)/ikeep.toml.5
	for shell in bash zsh fish; do target/dist/ikeep completions $$shell >$(GENERATED)/$$shell; done
	cargo deb --package ikeep --no-build --no-strip

# The package that stands in for Libreswan. See docs/node.md.
deb-ipsec: dist
	deploy/ipsec/build $(DIST) $(TARGET)/ikeep-ipsec.deb

# Installs outside the checkout in both ways, and runs the documented examples with each binary.
test-packages: deb build
	rm -rf $(INSTALLED) && mkdir $(INSTALLED)
	dpkg-deb --extract target/debian/ikeep_*.deb $(INSTALLED)/deb
	IKEEP_BIN=$(INSTALLED)/deb/usr/bin/ikeep $(INTEROP) operator::examples
	cd $(INSTALLED) && cargo install --locked --git file://$(CURDIR) --root git ikeep
	IKEEP_BIN=$(INSTALLED)/git/bin/ikeep $(INTEROP) operator::examples
	rm -rf $(INSTALLED)

# A Debian package that is unpacked, not installed: Prometheus's would start a server.
target/tools/%:
	mkdir -p target/tools
	cd target/tools && { apt-get download $* || { apt-get update -qq && apt-get download $*; }; }
	dpkg-deb --extract target/tools/$*_*.deb $@

test: test-promtool
test-promtool: build target/tools/prometheus
	$(PROMTOOL) check rules deploy/alerts.yml
	PROMTOOL=$(PROMTOOL) cargo test $(TEST_FLAGS) --lib promtool -- --ignored

# Needs `cargo install cargo-deny`.
deny:
	cargo deny check
