//! `ikeep doctor` tries what a standby relies on.

use proto_tests::lab::{Engine, Lab, Options, Pod};

fn doctor(pod: &Pod) -> String {
    pod.command("ikeep doctor").output().text()
}

fn finds_all_three_and_notices_a_loss(lab: &Lab) {
    let pod = Pod::new(&lab.node(1, 1), Engine::Ikeep);
    let text = doctor(&pod);
    for line in [
        "ok: ikeep's processes can find each other",
        "ok: a standby can hold a UDP port",
        "ok: the kernel takes ESP in UDP over IPv6",
    ] {
        assert!(text.contains(line), "no {line:?} in {text}");
    }

    let empty = pod.node.host_path().join("empty");
    std::fs::create_dir_all(empty.join("thread-self/net")).unwrap();
    std::fs::write(empty.join("thread-self/net/netlink"), "").unwrap();
    pod.bind(empty, "/proc");
    pod.node.ip("addr del ::1/128 dev lo");
    let text = doctor(&pod);
    for line in [
        "error: /proc/net/netlink does not list",
        "warning: cannot tell whether the kernel takes ESP in UDP over IPv6",
    ] {
        assert!(text.contains(line), "no {line:?} in {text}");
    }
}

#[test]
fn it_finds_what_the_standby_needs_and_notices_a_loss() {
    Options::light().run(finds_all_three_and_notices_a_loss);
}
