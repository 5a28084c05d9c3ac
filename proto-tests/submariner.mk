# ikeep beside Libreswan under Submariner's own gateway and route agent. See docs/submariner.md.

.PHONY: test-submariner test-submariner-certificates

# SUBMARINER names a directory with submariner-gateway and submariner-route-agent, statically linked.
# The second target takes only a gateway, of version 0.22 or later. Both need root, and openssl, etcd,
# kubectl and kube-apiserver on the path, as from conda-forge's etcd, kubernetes-client and
# kubernetes-server. FILTER selects tests by name.
test-submariner: SELECTED := --skip certificates:: $(FILTER)
test-submariner-certificates: SELECTED := certificates::$(FILTER)
test-submariner test-submariner-certificates:
	$(if $(SUBMARINER),,$(error set SUBMARINER to a directory with Submariner's programs))
	cargo build $(TEST_FLAGS) --bin ikeep
	IKEEP_SUBMARINER=$(abspath $(SUBMARINER)) IKEEP_KUBECTL=$$(command -v kubectl) \
	  cargo test $(TEST_FLAGS) --test submariner -- --test-threads 4 --show-output $(SELECTED)
