//! The one kind of loss that a peer can force, told apart from all others ping by ping.
//!
//! Libreswan sends on a new child SA as soon as it has made it, which is before its answer to our
//! request has reached us. The SA's keys depend on that answer, so those packets are lost wherever
//! the kernel cannot hold them: on an old one, and when ikeep is killed meanwhile.
//! We are node 1 here, and the peer is node 2.

use proto_tests::lab::{Capture, Exchange, Flow, Ike, Loss, Timeline};
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, SystemTime};

/// How long a running ikeep may take to act on an answer. It is counted in pings, which stall when
/// the machine does.
pub const REACTION: Duration = Duration::from_secs(1);

/// What else holds back the installation of an SA that the peer already sends on.
#[derive(Default)]
pub struct Delays {
    /// From each kill of ikeep until its successor was ready, in order.
    pub outages: Vec<Range<SystemTime>>,
    /// How many further exchanges it takes to get an SA that works, each begun straight after the last.
    pub further_exchanges: usize,
}

/// Allows no outbound loss, and no inbound loss but of pings that overtook an answer.
#[track_caller]
pub fn assert_only_overtakers_lost(loss: &Loss, capture: &Capture, delays: &Delays) {
    let faults = unexplained(loss, &capture.timeline(), delays);
    assert!(
        loss.sent() > 0 && faults.is_empty(),
        "{loss}\n{}",
        faults.join("\n")
    );
}

/// Says what is wrong with each lost ping that the peer's behaviour does not explain.
pub fn unexplained(loss: &Loss, timeline: &Timeline, delays: &Delays) -> Vec<String> {
    let outbound = loss.outbound.gaps().map(|gap| {
        let time = time_of_day(loss.outbound.times[gap[0]]);
        format!("{} outbound pings were lost from {time} on", gap.len())
    });
    let evidence = Evidence::new(&loss.inbound, timeline, delays);
    let inbound = loss.inbound.lost.iter().filter_map(|&ping| {
        let fault = evidence.explain(ping).err()?;
        let time = time_of_day(loss.inbound.times[ping]);
        Some(format!("inbound ping {ping} of {time} {fault}"))
    });
    outbound.chain(inbound).collect()
}

/// As the logs write it.
fn time_of_day(time: SystemTime) -> String {
    let time = time.duration_since(SystemTime::UNIX_EPOCH).unwrap();
    let (seconds, millis) = (time.as_secs(), time.subsec_millis());
    let (hour, minute) = (seconds / 3600 % 24, seconds / 60 % 60);
    format!("{hour:02}:{minute:02}:{:02}.{millis:03}", seconds % 60)
}

struct Evidence<'a> {
    pings: &'a Flow,
    timeline: &'a Timeline,
    delays: &'a Delays,
    /// The SA that carried each ping.
    spis: BTreeMap<usize, u32>,
    /// The first transmission of each of our requests.
    requests: Vec<&'a Ike>,
}

impl<'a> Evidence<'a> {
    fn new(pings: &'a Flow, timeline: &'a Timeline, delays: &'a Delays) -> Self {
        // A ping's ESP packet is the first that the peer sends after it, and before the next ping.
        let mut spis = BTreeMap::new();
        for esp in timeline.esp.iter().filter(|esp| esp.node == 2) {
            if let Some(ping) = pings.sent_by(esp.at).checked_sub(1) {
                spis.entry(ping).or_insert(esp.spi);
            }
        }
        let mut requests: Vec<&Ike> = Vec::new();
        for ike in &timeline.ike {
            let is_repeated = requests
                .iter()
                .any(|earlier| is_same_exchange(earlier, ike));
            if ike.node == 1 && !ike.response && !is_repeated {
                requests.push(ike);
            }
        }
        Self {
            pings,
            timeline,
            delays,
            spis,
            requests,
        }
    }

    fn explain(&self, ping: usize) -> Result<(), String> {
        let spi = *self.spis.get(&ping).ok_or("never left the peer")?;
        let mut earlier = self.spis.range(..ping).filter(|(_, other)| **other == spi);
        if earlier.any(|(ping, _)| self.pings.lost.binary_search(ping).is_err()) {
            return Err(format!("was sent on {spi:08x}, which had worked before"));
        }
        let first_use = self.timeline.esp.iter().find(|esp| esp.spi == spi);
        let first_use = first_use.unwrap().at;
        let makes_it = |request: &Ike| {
            matches!(
                request.exchange,
                Exchange::CreateChild | Exchange::FollowUp | Exchange::Auth
            ) && request.at < first_use
        };
        let mut candidates = (0..self.requests.len()).filter(|&it| makes_it(self.requests[it]));
        match candidates.any(|request| ping < self.deadline(request)) {
            true => Ok(()),
            false => Err(format!("was sent on {spi:08x}, when we awaited no answer")),
        }
    }

    /// The first ping that may not be lost to the request at this position.
    fn deadline(&self, position: usize) -> usize {
        let request = self.requests[position];
        let mut deadline = self.acted_on_answer(request);
        let later = &self.requests[position + 1..];
        for further in later.iter().take(self.delays.further_exchanges) {
            if self.pings.sent_by(further.at) <= deadline {
                deadline = deadline.max(self.acted_on_answer(further));
            }
        }
        // Our next request on that IKE SA proves that we are done with this one, however early it comes.
        let next = later.iter().find(|next| next.spis == request.spis);
        match next.filter(|_| self.delays.further_exchanges == 0) {
            Some(next) => deadline.min(self.pings.sent_by(next.at)),
            None => deadline,
        }
    }

    /// How many pings had been sent once ikeep had run for [`REACTION`] since the answer first reached
    /// its node. A request that was never answered explains nothing.
    fn acted_on_answer(&self, request: &Ike) -> usize {
        let mut delivered = self.timeline.delivered.iter();
        let answer =
            delivered.find(|it| it.node == 1 && it.response && is_same_exchange(request, it));
        let Some(answer) = answer else { return 0 };
        let reaction = REACTION.div_duration_f64(self.pings.period) as usize;
        let mut deadline = self.pings.sent_by(answer.at) + reaction;
        for outage in &self.delays.outages {
            if self.pings.sent_by(outage.start) < deadline {
                deadline = deadline.max(self.pings.sent_by(outage.end) + reaction);
            }
        }
        deadline
    }
}

/// The responder's SPI is left out, since an IKE_SA_INIT request has none yet.
fn is_same_exchange(one: &Ike, other: &Ike) -> bool {
    (one.spis.0, one.id) == (other.spis.0, other.id)
}
