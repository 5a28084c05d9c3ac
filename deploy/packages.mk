# Packages, and checks of them that are too slow for CI.

.PHONY: deb test-packages deny

GENERATED := target/generated
INSTALLED := /var/tmp/ikeep-installed

# target/debian/ikeep_*.deb. Needs `cargo install cargo-deb`.
deb: dist
	rm -rf $(GENERATED) && mkdir -p $(GENERATED)/man
	target/dist/ikeep man $(GENERATED)/man
	for shell in bash zsh fish; do target/dist/ikeep completions $$shell >$(GENERATED)/$$shell; done
	cargo deb --package ikeep --profile dist --no-build --no-strip

# Installs outside the checkout in both ways, and runs the documented examples with each binary.
test-packages: deb build
	rm -rf $(INSTALLED) && mkdir $(INSTALLED)
	dpkg-deb --extract target/debian/ikeep_*.deb $(INSTALLED)/deb
	IKEEP_BIN=$(INSTALLED)/deb/usr/bin/ikeep $(INTEROP) operator::examples
	cd $(INSTALLED) && cargo install --locked --git file://$(CURDIR) --root git ikeep
	IKEEP_BIN=$(INSTALLED)/git/bin/ikeep $(INTEROP) operator::examples
	rm -rf $(INSTALLED)

# Needs `cargo install cargo-deny`.
deny:
	cargo deny check
