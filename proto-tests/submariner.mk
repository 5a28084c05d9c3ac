# ikeep beside Libreswan under Submariner's own gateway and route agent. See docs/submariner.md.

.PHONY: test-submariner

# SUBMARINER names a directory with submariner-gateway and submariner-route-agent, statically linked.
# Needs root, and openssl, etcd, kubectl and kube-apiserver on the path, as from conda-forge's etcd,
# kubernetes-client and kubernetes-server. FILTER selects tests by name.
test-submariner:
	$(if $(SUBMARINER),,$(error set SUBMARINER to a directory with submariner-gateway and submariner-route-agent))
	cargo build $(CARGO_FLAGS) --bin ikeep
	IKEEP_SUBMARINER=$(abspath $(SUBMARINER)) \
	  cargo test $(CARGO_FLAGS) --test submariner -- --test-threads 4 --show-output $(FILTER)
