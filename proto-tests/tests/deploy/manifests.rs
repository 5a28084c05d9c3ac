//! The manifests, on a real control plane on loopback. Its nodes have no kubelet, so no pod runs.

use crate::control_plane::ControlPlane;
use proto_tests::lab::{PATIENCE, checkout, wait_for};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;

impl ControlPlane {
    fn with_scheduler() -> Self {
        let (mut cluster, _) = Self::start(Path::new(env!("CARGO_TARGET_TMPDIR")).join("cluster"));
        let client = "--kubeconfig=config --secure-port=0 --leader-elect=false";
        cluster.serve(&format!("kube-scheduler {client}"));
        cluster.serve(&format!(
            "kube-controller-manager {client} --controllers=daemonset"
        ));
        cluster
    }

    fn add_node(&self, name: &str, labels: Value) {
        let node = json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name, "labels": labels},
            "spec": {"taints": [{"key": "dedicated", "effect": "NoExecute"}]},
            "status": {"allocatable": {"cpu": "1", "memory": "1Gi", "pods": "10"}},
        });
        self.write("node.json", node);
        self.kubectl("create -f node.json");
    }

    /// Edits the kustomization as an administrator would, and applies it.
    fn apply(&self, components: &str) {
        let source = checkout().join("deploy/kubernetes");
        let mut copy = self.command("cp -r -t .");
        assert!(copy.arg(&source).status().unwrap().success());
        let text = fs::read_to_string(source.join("kustomization.yaml")).unwrap();
        let edited = text.replace("components: []", &format!("components: [{components}]"));
        self.write("kubernetes/kustomization.yaml", edited);
        self.kubectl("apply --validate=strict -k kubernetes");
    }

    /// Waits until that many pods are bound to a node and not being deleted.
    #[track_caller]
    fn wait_for_pods(&self, count: usize) -> Vec<Value> {
        wait_for(&format!("{count} pods are scheduled"), PATIENCE, || {
            let list: Value = serde_json::from_str(&self.kubectl("get pods -o json")).unwrap();
            let mut pods = list["items"].as_array().unwrap().clone();
            pods.retain(|it| it["metadata"]["deletionTimestamp"].is_null());
            pods.retain(|it| it["spec"]["nodeName"].is_string());
            (pods.len() == count).then_some(pods)
        })
    }

    /// Reports, as the kubelet would, that the pod has long passed its probe.
    fn make_ready(&self, pod: &Value) {
        let since = &pod["metadata"]["creationTimestamp"];
        let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": since});
        let patch = json!({"status": {"phase": "Running", "conditions": [ready]}});
        let name = name(pod);
        self.kubectl(&format!("patch pod {name} --subresource=status -p {patch}"));
    }
}

fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}

#[test]
fn they_are_accepted_and_an_update_overlaps_two_standbys() {
    let cluster = ControlPlane::with_scheduler();
    cluster.kubectl("create namespace submariner-operator");
    cluster.add_node("gateway", json!({"submariner.io/gateway": "true"}));
    cluster.add_node("worker", json!({}));

    cluster.apply("");
    let old = cluster.wait_for_pods(1).remove(0);
    assert_eq!(old["spec"]["nodeName"], "gateway");
    assert!(old["spec"]["priority"].as_u64() > Some(2_000_000_000));
    cluster.make_ready(&old);
    cluster.kubectl("rollout status daemonset/ikeep-standby --timeout=60s");

    cluster.apply("metrics, openshift");
    let mut both = cluster.wait_for_pods(2);
    both.retain(|it| name(it) != name(&old));
    let [new] = &both[..] else {
        panic!("the old pod went before the new one was ready");
    };
    assert_eq!(new["spec"]["nodeName"], "gateway");
    cluster.make_ready(new);
    assert_eq!(name(&cluster.wait_for_pods(1)[0]), name(new));

    // A variable expands only in those after it.
    let container = &new["spec"]["containers"][0];
    let position = |name: &str| {
        let mut variables = container["env"].as_array().unwrap().iter();
        variables.position(|it| it["name"] == name).expect(name)
    };
    assert!(position("NODE_IP") < position("IKEEP_METRICS"));
    assert!(container["livenessProbe"]["httpGet"]["host"].is_null());
    let context = &new["spec"]["securityContext"];
    assert_eq!(context["seLinuxOptions"]["type"], "spc_t");
    let binding =
        cluster.kubectl("get rolebinding ikeep-standby -o jsonpath={..subjects..namespace}");
    assert_eq!(binding, "submariner-operator");

    cluster.kubectl("delete -k kubernetes");
}
