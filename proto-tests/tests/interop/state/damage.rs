use super::{contains, journals};
use crate::standby::Witness;
use crate::support::{Kind, cases, one_sided, rekey, tunnel, wait_for_log};
use ikeep::store::read_journal;
use proto_tests::lab::Engine::Ikeep;
use proto_tests::lab::Signal::SIGKILL;
use proto_tests::lab::{self, Lab, Options, PATIENCE};
use std::fs;

fn assert_no_damage_gives_other_records(bytes: &[u8]) {
    let whole = read_journal(bytes).unwrap();
    for position in 0..bytes.len() {
        assert!(
            read_journal(&bytes[..position]).is_err(),
            "cut at {position}"
        );
        let mut flipped = bytes.to_vec();
        flipped[position] ^= 0xff;
        assert!(
            read_journal(&flipped).ok().is_none_or(|it| it == whole),
            "flip at {position}"
        );
    }
}

fn a_damaged_journal_costs_only_a_negotiation(lab: &Lab, damage: fn(&mut Vec<u8>)) {
    let cable = one_sided();
    let (mut ours, victim) = tunnel(lab, Ikeep, &cable);
    let mut bystander = lab.gateway(3, Ikeep);
    ours.join(&mut bystander, &cable);
    rekey(&victim, Kind::Child, &lab.capture());
    let (old, spared) = (victim.node.spis(), bystander.node.spis());
    let pings = [&victim, &bystander].map(|peer| ours.node.ping(&peer.node, 20));
    ours.stop(SIGKILL);

    let paths = journals(&ours.pod.path("/dev/shm/ikeep")).into_iter();
    let mut files: Vec<_> = paths.map(|path| (fs::read(&path).unwrap(), path)).collect();
    files.retain(|(bytes, _)| contains(bytes, ours.name().as_bytes()));
    let [(mut bytes, path)] = files.try_into().unwrap();
    assert_no_damage_gives_other_records(&bytes);
    damage(&mut bytes);
    fs::write(path, bytes).unwrap();

    ours.start();
    assert_eq!(ours.traffic().len(), 1);
    wait_for_log(&ours, "set aside");
    assert_eq!(ours.log().matches("set aside").count(), 1);
    ours.reconnect();
    lab::wait_until("the orphaned SAs are replaced", PATIENCE, || {
        ours.node.spis().is_disjoint(&old)
    });
    pings
        .into_iter()
        .for_each(|it| it.finish().assert_none_lost());
    assert_eq!(bystander.node.spis(), spared);
    let mut witness = Witness::new(lab, &ours, &bystander);
    witness.rekey(&bystander);
    witness.saw_nothing();
}

cases! { a_damaged_journal_costs_only_a_negotiation, Options::light();
    flipped(|bytes| bytes[30] ^= 1);
    soak:
    cut(|bytes| bytes.truncate(bytes.len() - 1)),
}
