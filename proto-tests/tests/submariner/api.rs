//! The one API server that all scenarios share. It runs outside the lab, where it is fast, and each
//! cluster and each broker is one of its namespaces.

use crate::control_plane::ControlPlane;
use crate::network::{CLUSTERS, Place};
use base64::prelude::{BASE64_STANDARD, Engine};
use proto_tests::lab::{self, Node, uplink};
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::{fs, thread};

/// The Service whose address a cluster behind a load balancer publishes.
pub const BALANCER: &str = "submariner-gateway";

static SERVER: OnceLock<Mutex<ControlPlane>> = OnceLock::new();

pub fn home() -> PathBuf {
    lab::target().join("tmp/submariner")
}

/// The operator would install these. A schema that keeps every field does for Submariner's own.
fn definition(kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.submariner.io")},
        "spec": {
            "group": "submariner.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [
                {"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}},
            ],
        },
    })
}

fn object(kind: &str, name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}})
}

fn create(server: &ControlPlane, items: Vec<Value>) {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
    server.write("objects.json", list);
    server.kubectl("create --validate=false -f objects.json");
}

fn start() -> u16 {
    let (started, server) = mpsc::channel();
    // The servers live as long as the thread that started them, and this one ends with the program.
    thread::spawn(move || {
        started.send(ControlPlane::start(home())).unwrap();
        loop {
            thread::park();
        }
    });
    let (server, port) = server.recv().expect("the API server did not start");
    let mut items = Vec::from(["Cluster", "Endpoint", "Gateway", "RouteAgent"].map(definition));
    // Nodes belong to no namespace, so all scenarios have the same ones.
    for place in CLUSTERS.into_iter().flat_map(Place::all_in) {
        let mut node = object("Node", &place.name());
        node["status"] = json!({"addresses": [{"type": "InternalIP", "address": place.private()}]});
        items.push(node);
    }
    create(&server, items);
    server.kubectl("wait --for=condition=Established --timeout=120s crd --all");
    SERVER.get_or_init(|| Mutex::new(server));
    port
}

/// The name of the calling test, as the start of its namespaces' names.
pub fn prefix() -> String {
    let test = thread::current().name().unwrap().to_owned();
    let name = test.rsplit("::").next().unwrap().replace('_', "-");
    name.chars().take(50).collect()
}

pub fn namespace(prefix: &str, cluster: u8) -> String {
    format!("{prefix}-{cluster}")
}

/// The namespace of the broker between an odd cluster and the next one.
pub fn broker(prefix: &str, cluster: u8) -> String {
    format!("{prefix}-broker{}", cluster.div_ceil(2))
}

/// Makes the calling test's namespaces. Inside the lab they exist already.
pub fn prepare() {
    uplink::offer(start);
    let Some(server) = SERVER.get() else { return };
    let (server, prefix) = (server.lock().unwrap(), prefix());
    let mut items = Vec::from([1, 3].map(|it| object("Namespace", &broker(&prefix, it))));
    for cluster in CLUSTERS {
        let mut service = object("Service", BALANCER);
        service["metadata"]["namespace"] = namespace(&prefix, cluster).into();
        service["spec"] = json!({
            "type": "LoadBalancer",
            "allocateLoadBalancerNodePorts": false,
            "ports": [{"port": 4500, "protocol": "UDP"}],
        });
        items.push(object("Namespace", &namespace(&prefix, cluster)));
        items.extend((cluster % 2 == 1).then_some(service));
    }
    create(&server, items);
    for cluster in [1, 3] {
        let ingress = json!([{"ip": crate::network::balancer(cluster)}]);
        let patch = json!({"status": {"loadBalancer": {"ingress": ingress}}});
        server.kubectl(&format!(
            "-n {} patch service {BALANCER} --subresource=status -p {patch}",
            namespace(&prefix, cluster)
        ));
    }
}

/// Outside the lab, does some work with the server.
pub fn with_server<T>(work: impl FnOnce(&ControlPlane) -> T) -> Option<T> {
    Some(work(&SERVER.get()?.lock().unwrap()))
}

/// The API server as one program sees it: a port on its node's loopback, relayed out of the lab.
pub struct Link {
    pub address: String,
    held: Arc<AtomicBool>,
}

fn relay(mut from: TcpStream, mut to: TcpStream, held: &AtomicBool) {
    to.set_nodelay(true).unwrap();
    let mut buffer = [0; 16384];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        while held.load(Ordering::Relaxed) {
            lab::sleep(0.2);
        }
        if to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Both);
}

impl Link {
    pub fn on(node: &Node) -> Self {
        let listener = node.enter(|| TcpListener::bind("127.0.0.1:0")).unwrap();
        let link = Self {
            address: listener.local_addr().unwrap().to_string(),
            held: Arc::default(),
        };
        let held = link.held.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let server = uplink::connect().expect("reaching the API server");
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let held = held.clone();
                    thread::spawn(move || relay(from, to, &held));
                }
            }
        });
        link
    }

    /// While it is held, nothing passes either way.
    pub fn hold(&self, held: bool) {
        self.held.store(held, Ordering::Relaxed);
    }

    pub fn kubeconfig(&self) -> String {
        let server = json!({
            "server": format!("https://{}", self.address),
            "certificate-authority-data": BASE64_STANDARD.encode(authority()),
        });
        let config = json!({
            "clusters": [{"name": "lab", "cluster": server}],
            "users": [{"name": "lab", "user": {"token": token()}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        });
        config.to_string()
    }
}

pub fn token() -> String {
    fs::read_to_string(home().join("token")).unwrap()
}

/// The API server's certificate.
pub fn authority() -> Vec<u8> {
    fs::read(home().join("certs/apiserver.crt")).unwrap()
}
