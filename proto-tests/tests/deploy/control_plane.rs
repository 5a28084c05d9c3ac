//! A real etcd and API server on loopback.

use proto_tests::lab::wait_until;
use serde_json::json;
use std::fs::{self, File};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command};

const START_SECONDS: u64 = 180;

pub struct ControlPlane {
    /// Holds the servers' files and logs, the client's `config` and its `token`.
    home: PathBuf,
    servers: Vec<Child>,
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        for server in self.servers.iter_mut().rev() {
            let _ = server.kill();
            let _ = server.wait();
        }
    }
}

impl ControlPlane {
    /// Returns it with the API server's port. The servers end with the calling thread at the latest.
    pub fn start(home: PathBuf) -> (Self, u16) {
        let _ = fs::remove_dir_all(&home);
        fs::create_dir_all(&home).unwrap();
        let mut plane = Self {
            home,
            servers: Vec::new(),
        };
        let free = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [etcd, etcd_peer, api] = free.map(|it| it.local_addr().unwrap().port());
        let token = format!("{:032x}", fastrand::u128(..));
        plane.write("token", &token);
        plane.write("tokens", format!("{token},admin,1,system:masters\n"));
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
        plane.write("config", config);
        plane.run("openssl genrsa -out key").unwrap();

        plane.serve(&format!(
            "etcd --unsafe-no-fsync --listen-peer-urls=http://127.0.0.1:{etcd_peer}
             --listen-client-urls=http://127.0.0.1:{etcd}
             --advertise-client-urls=http://127.0.0.1:{etcd}"
        ));
        plane.serve(&format!(
            "kube-apiserver --etcd-servers=http://127.0.0.1:{etcd} --cert-dir=certs
             --bind-address=127.0.0.1 --secure-port={api} --advertise-address=127.0.0.1
             --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24
             --token-auth-file=tokens --anonymous-auth=false --authorization-mode=RBAC
             --service-account-issuer=lab --service-account-key-file=key
             --service-account-signing-key-file=key"
        ));
        wait_until("the API server is ready", START_SECONDS, || {
            plane.try_kubectl("get --raw /readyz").is_ok()
        });
        (plane, api)
    }

    pub fn write(&self, name: &str, content: impl ToString) {
        fs::write(self.home.join(name), content.to_string()).unwrap();
    }

    pub fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(&self.home).env_clear();
        command.env("PATH", std::env::var_os("PATH").unwrap());
        command
    }

    pub fn serve(&mut self, line: &str) {
        let mut command = self.command(&format!("setpriv --pdeathsig KILL {line}"));
        let name = line.split_whitespace().next().unwrap();
        let log = File::create(self.home.join(name).with_extension("log")).unwrap();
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
    pub fn kubectl(&self, line: &str) -> String {
        self.try_kubectl(line).expect(line)
    }
}
