//! The manifests, on a real control plane on loopback. Its nodes have no kubelet, so no pod runs.

use proto_tests::lab::{PATIENCE, checkout, wait_for, wait_until};
use serde_json::{Value, json};
use std::fs::{self, File};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command};

const START_SECONDS: u64 = 180;

struct Cluster {
    /// Holds the servers' files and logs, and a copy of the manifests.
    home: PathBuf,
    servers: Vec<Child>,
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for server in self.servers.iter_mut().rev() {
            let _ = server.kill();
            let _ = server.wait();
        }
    }
}

impl Cluster {
    fn start() -> Self {
        let home = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("cluster");
        let _ = fs::remove_dir_all(&home);
        fs::create_dir_all(&home).unwrap();
        let mut cluster = Self {
            home,
            servers: Vec::new(),
        };
        let free = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [etcd, etcd_peer, api] = free.map(|it| it.local_addr().unwrap().port());
        let token = format!("{:032x}", fastrand::u128(..));
        cluster.write("tokens", format!("{token},admin,1,system:masters\n"));
        let server = json!({
            "server": format!("https://127.0.0.1:{api}"),
            "certificate-authority": "certs/apiserver.crt",
        });
        let context = json!({"cluster": "lab", "user": "lab", "namespace": "submariner-operator"});
        let config = json!({
            "clusters": [{"name": "lab", "cluster": server}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": context}],
            "current-context": "lab",
        });
        cluster.write("config", config);
        cluster.run("openssl genrsa -out key").unwrap();

        cluster.serve(&format!(
            "etcd --unsafe-no-fsync --listen-peer-urls=http://127.0.0.1:{etcd_peer}
             --listen-client-urls=http://127.0.0.1:{etcd}
             --advertise-client-urls=http://127.0.0.1:{etcd}"
        ));
        cluster.serve(&format!(
            "kube-apiserver --etcd-servers=http://127.0.0.1:{etcd} --cert-dir=certs
             --bind-address=127.0.0.1 --secure-port={api} --advertise-address=127.0.0.1
             --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24
             --token-auth-file=tokens --anonymous-auth=false --authorization-mode=RBAC
             --service-account-issuer=lab --service-account-key-file=key
             --service-account-signing-key-file=key"
        ));
        wait_until("the API server is ready", START_SECONDS, || {
            cluster.try_kubectl("get --raw /readyz").is_ok()
        });
        let client = "--kubeconfig=config --secure-port=0 --leader-elect=false";
        cluster.serve(&format!("kube-scheduler {client}"));
        cluster.serve(&format!(
            "kube-controller-manager {client} --controllers=daemonset"
        ));
        cluster
    }

    fn write(&self, name: &str, content: impl ToString) {
        fs::write(self.home.join(name), content.to_string()).unwrap();
    }

    fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(&self.home).env_clear();
        command.env("PATH", std::env::var_os("PATH").unwrap());
        command
    }

    fn serve(&mut self, line: &str) {
        let mut command = self.command(line);
        let name = command.get_program().to_owned();
        let log = File::create(self.home.join(&name).with_extension("log")).unwrap();
        let server = command.stderr(log).spawn();
        (self.servers).push(server.unwrap_or_else(|error| panic!("starting {name:?}: {error}")));
    }

    fn run(&self, line: &str) -> Result<String, String> {
        let output = self.command(line).output();
        let output = output.unwrap_or_else(|error| panic!("{line}: {error}"));
        match output.status.success() {
            true => Ok(String::from_utf8(output.stdout).unwrap()),
            false => Err(String::from_utf8(output.stderr).unwrap()),
        }
    }

    fn try_kubectl(&self, line: &str) -> Result<String, String> {
        let options = "--kubeconfig=config --cache-dir=cache --warnings-as-errors";
        self.run(&format!("kubectl {options} {line}"))
    }

    #[track_caller]
    fn kubectl(&self, line: &str) -> String {
        self.try_kubectl(line).expect(line)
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
    let cluster = Cluster::start();
    cluster.kubectl("create namespace submariner-operator");
    cluster.add_node("gateway", json!({"submariner.io/gateway": "true"}));
    cluster.add_node("worker", json!({}));

    cluster.apply("");
    let old = cluster.wait_for_pods(1).remove(0);
    assert_eq!(old["spec"]["nodeName"], "gateway");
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
