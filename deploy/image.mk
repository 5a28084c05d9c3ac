# The gateway's image, and checks of it and of the manifests that are too slow for CI.
# See docs/submariner.md.

.PHONY: image test-image test-manifests

NATIVE_ARCH := $(patsubst x86_64,amd64,$(patsubst aarch64,arm64,$(shell uname -m)))
ARCHES := $(NATIVE_ARCH)
IMAGE := localhost/ikeep-gateway
BUILDAH := buildah

CONTEXT := target/image/context
CPU_amd64 := x86_64
CPU_arm64 := aarch64

# Needs BASE, the stock gateway image. IMAGE becomes a manifest list with an entry for each of ARCHES.
image: image-context $(ARCHES:%=image-binary-%)
	$(BUILDAH) manifest rm $(IMAGE) >/dev/null 2>&1 || true
	for arch in $(ARCHES); do \
	  $(BUILDAH) build --platform linux/$$arch --build-arg BASE=$(BASE) --manifest $(IMAGE) \
	    --file deploy/Containerfile $(CONTEXT) || exit; \
	done

.PHONY: image-context image-binary-$(NATIVE_ARCH)
image-context:
	$(if $(BASE),,$(error set BASE to the gateway image that your operator deploys; see docs/submariner.md))
	rm -rf $(CONTEXT)
	install -D deploy/entrypoint $(CONTEXT)/entrypoint
	for name in pluto ipsec whack; do \
	  mkdir $(CONTEXT)/$$name && ln -s /usr/local/bin/ikeep $(CONTEXT)/$$name/$$name || exit; \
	done

# IKEEP_BIN names a static binary to use instead of building one.
image-binary-$(NATIVE_ARCH): $(if $(IKEEP_BIN),,dist)
	install -D $(or $(IKEEP_BIN),target/dist/ikeep) $(CONTEXT)/$(NATIVE_ARCH)/ikeep

image-binary-%: TRIPLE = $(or $(CPU_$*),$(error ARCHES may hold amd64 and arm64, not $*))-unknown-linux-gnu
image-binary-%:
	cargo rustc --release --locked --bin ikeep --target $(TRIPLE) \
	  --config 'target.$(TRIPLE).linker="$(CPU_$*)-linux-gnu-gcc"' -- $(STATIC)
	install -D target/$(TRIPLE)/release/ikeep $(CONTEXT)/$*/ikeep

DEPLOY_TESTS := cargo test $(TEST_FLAGS) --test deploy --
# A store of its own, with the one driver that works on any file system.
TEST_BUILDAH := buildah --storage-driver vfs --root $(CURDIR)/target/image/store --runroot $(CURDIR)/target/image/run

# Needs root, and Debian's buildah, podman, crun and mmdebstrap.
test-image:
	rm -rf target/image
	proto-tests/tests/deploy/stand-in/build target/image/stand-in
	$(TEST_BUILDAH) build --tag localhost/stand-in target/image/stand-in
	$(MAKE) image BASE=localhost/stand-in IMAGE=localhost/under-test ARCHES=$(NATIVE_ARCH) BUILDAH='$(TEST_BUILDAH)'
	$(TEST_BUILDAH) manifest push --all localhost/under-test oci:target/image/oci
	IKEEP_IMAGE=oci:$(CURDIR)/target/image/oci $(DEPLOY_TESTS) --test-threads 8 image::$(FILTER)

# Needs openssl, etcd, kubectl and Kubernetes' servers on the path, as from conda-forge's etcd,
# kubernetes-client and kubernetes-server.
test-manifests:
	$(DEPLOY_TESTS) manifests::
