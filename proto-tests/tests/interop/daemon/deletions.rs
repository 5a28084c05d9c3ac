//! Something deletes the daemon's files while it runs, as a cleaner of /run might.

use super::{assert_connection_is_resumed, lone_gateway};
use crate::standby::Standby;
use crate::support::{cases, one_sided, wait_for_log};
use proto_tests::lab::Engine::Ikeep;
use proto_tests::lab::Signal::SIGKILL;
use proto_tests::lab::{self, Gateway, Lab, Options, PATIENCE};
use std::fs;

fn the_state_is_written_again(lab: &Lab, accident: &str) {
    let mut ours = Gateway::new(&lab.node(1, 2), Ikeep);
    (ours.env).push(("IKEEP_STATE_DIR".into(), "/host/state".into()));
    ours.start();
    ours.connect(&lab.node(2, 2), &one_sided());
    ours.pod.command("sh -c").arg(accident).ok();
    lab::wait_until("the files are back", PATIENCE, || {
        let mut listing = ours.pod.command("sh -c");
        listing = listing.arg("ls /host/state/manifest /host/state/*.journal");
        listing.output().status.success()
    });
    // The answer comes only once the repair is over.
    assert!(!ours.run("ikeep status").contains("cannot save"));
    ours.stop(SIGKILL);
    assert_connection_is_resumed(&mut ours);
}

cases! { the_state_is_written_again, Options::native();
    directory("rm -r /host/state"),
    manifest("rm /host/state/manifest"),
    journal("rm /host/state/*.journal"),
    renamed("mv /host/state /host/elsewhere"),
}

#[test]
fn a_standbys_directory_gets_its_copy_back() {
    Options::native().run(|lab| {
        let ours = lone_gateway(lab);
        let _standby = Standby::start(&ours.node, "standby");
        wait_for_log(&ours, "moved the state");
        let state = ours.node.host_path().join("state");
        fs::remove_dir_all(&state).unwrap();
        lab::wait_until("the copy is back", PATIENCE, || {
            state.join("manifest").exists()
        });
        assert!(!ours.run("ikeep status").contains("cannot save"));
    });
}

#[test]
fn doctor_tells_of_a_directory_that_cannot_be_made_again() {
    Options::native().run(|lab| {
        let mut ours = Gateway::new(&lab.node(1, 2), Ikeep);
        // A volume whose directory on the node is deleted stays mounted, and takes no file.
        let volume = ours.node.host_path().join("volume");
        fs::create_dir(&volume).unwrap();
        ours.pod.bind(&volume, "/state");
        (ours.env).push(("IKEEP_STATE_DIR".into(), "/state".into()));
        ours.start();
        ours.connect(&lab.node(2, 2), &one_sided());
        fs::remove_dir_all(volume).unwrap();
        let doctor = ours.pod.command("ikeep doctor").output().text();
        assert!(
            doctor.contains("error: the state is not being saved"),
            "{doctor}"
        );
    });
}

fn the_control_socket_is_made_again(lab: &Lab, accident: &str) {
    let ours = lone_gateway(lab);
    for _ in 0..2 {
        ours.run(accident);
        lab::wait_until("whack gets through", PATIENCE, || {
            ours.try_whack("--trafficstatus").status.success()
        });
    }
}

cases! { the_control_socket_is_made_again, Options::native();
    file("rm /run/pluto/pluto.ctl"),
    directory("rm -r /run/pluto"),
}
