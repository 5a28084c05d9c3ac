use super::{contains, journals};
use crate::standby::Standby;
use crate::support::{Kind, one_sided, rekey, wait_until_clean};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use ikeep::store::read_journal;
use proto_tests::lab::Engine::{Ikeep, Libreswan5};
use proto_tests::lab::Signal::SIGKILL;
use proto_tests::lab::{self, Gateway, Options, PATIENCE, PSK};
use std::collections::BTreeSet;
use std::fs;

/// Whole groups of base64, and shorter than any key.
const WINDOW: usize = 12;

#[derive(Default)]
struct Evidence {
    /// The ESP keys, as the kernel has them.
    esp: BTreeSet<Vec<u8>>,
    /// Every saved record, among which are all the IKE SAs' keys.
    records: BTreeSet<Vec<u8>>,
    output: String,
}

impl Evidence {
    fn gather(&mut self, ours: &Gateway, standby: &Standby) {
        for sa in ours.node.sas() {
            let words = sa.text.split([' ', '\\', '\t']);
            let keys = words.filter_map(|it| hex::decode(it.strip_prefix("0x")?).ok());
            self.esp.extend(keys.filter(|key| key.len() >= 16));
        }
        // The standby relays these, so their answers come after any save in progress.
        for command in ["ikeep status", "ikeep status --json", "ikeep doctor"] {
            self.output += &standby.pod.command(command).output().text();
        }
        for path in journals(&ours.node.host_path().join("state")) {
            let bytes = fs::read(path).unwrap();
            for key in self.esp.iter().map(Vec::as_slice).chain([PSK.as_bytes()]) {
                assert!(
                    !key.windows(WINDOW).any(|it| contains(&bytes, it)),
                    "a key is saved"
                );
            }
            let records = read_journal(&bytes).unwrap().records;
            (self.records).extend(records.iter().map(|(_, it)| it.expose().to_vec()));
        }
    }

    fn assert_output_has_no_key(&self) {
        let keys = || self.esp.iter().map(Vec::as_slice).chain([PSK.as_bytes()]);
        let raw = self.output.as_bytes();
        assert!(
            !keys()
                .flat_map(|it| it.windows(WINDOW))
                .any(|it| contains(raw, it))
        );
        // Hex and lists of numbers, whatever separates them.
        let squeezed =
            (self.output.to_lowercase().replace("0x", "")).replace([' ', ',', ':', '\n'], "");
        let secrets = keys().chain(self.records.iter().map(Vec::as_slice));
        let varied = |window: &&[u8]| window.iter().collect::<BTreeSet<_>>().len() > WINDOW / 2;
        for window in secrets.flat_map(|it| it.windows(WINDOW)).filter(varied) {
            let decimal: String = window.iter().map(u8::to_string).collect();
            for spelling in [hex::encode(window), decimal] {
                assert!(
                    !contains(squeezed.as_bytes(), spelling.as_bytes()),
                    "{spelling}"
                );
            }
            assert!(!contains(raw, BASE64_STANDARD.encode(window).as_bytes()));
        }
    }
}

#[test]
fn no_output_has_a_key_and_the_state_has_neither_psk_nor_esp_key() {
    Options::light().run(|lab| {
        let (cable, node) = (one_sided().encapsulated(true), lab.node(1, 2));
        let pod = lab::Pod::new(&node, Ikeep);
        let standby = Standby::run(
            pod,
            "env IKEEP_STATE_DIR=/host/state IKEEP_DEBUG=true",
            "standby",
        );
        let (mut ours, mut peer) = (Gateway::new(&node, Ikeep), lab.gateway(2, Libreswan5));
        ours.env.push(("IKEEP_DEBUG".into(), "true".into()));
        ours.start();
        ours.connect_both(&mut peer, &cable);
        wait_until_clean(&ours, &peer, &cable);
        let (mut evidence, capture) = (Evidence::default(), lab.capture());
        evidence.gather(&ours, &standby);
        for starter in [&ours, &peer] {
            for kind in [Kind::Child, Kind::Ike] {
                rekey(starter, kind, &capture);
                evidence.gather(&ours, &standby);
            }
        }
        ours.stop(SIGKILL);
        standby.wait_for_takeover(1);
        rekey(&peer, Kind::Child, &capture);
        evidence.gather(&ours, &standby);
        ours.start();
        evidence.output += &(ours.whack("--trafficstatus") + &ours.run("ipsec status"));
        ours.whack(&format!("--delete --name {}", ours.name()));
        lab::wait_until("the state is gone", PATIENCE, || {
            journals(&node.host_path().join("state")).is_empty()
        });

        evidence.output += &(ours.log() + &standby.log());
        assert_eq!(evidence.esp.len(), 8);
        assert!(evidence.output.contains("rekeyed") && evidence.records.len() > 5);
        evidence.assert_output_has_no_key();
    });
}
