//! `ikeep cleanup`: asks the primary if one runs, and otherwise takes its place for a moment.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::time::Duration;

use super::handover::{Links, Message, ProcessId, ProcessKind};
use super::primary::Claim;
use super::process::{Behaviour, Next, Process};
use super::signals::Signals;
use super::state_dirs::StateDirs;
use super::{Error, Options, clock};
use crate::control::{Call, Frontend, Server};
use crate::ike::{Role, Time};
use crate::xfrm::Kernel;

/// How long another process may keep silent.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

enum Stage {
    Claiming(Claim),
    Cleaning,
    FindingPrimary,
    Asked(ProcessId),
    /// With the standbys that have freed their ports.
    Releasing(BTreeSet<ProcessId>),
}

struct Cleanup {
    stage: Stage,
    deadline: Time,
}

pub async fn run(options: Options) -> Result<(), Error> {
    let mut signals = Signals::new()?;
    let kernel = Kernel::open()?;
    // No primary will look for the state where this command happens to run.
    let state_dirs = StateDirs::new(&options, Role::Standby)?;
    super::confine(Role::Standby)?;
    let (links, stage) = match Links::join(ProcessKind::Primary)? {
        Some(links) => (links, Stage::Claiming(Claim::new())),
        None => {
            let links = Links::join(ProcessKind::Client)?.expect("only a primary is turned away");
            (links, Stage::FindingPrimary)
        }
    };
    let mut process = Process::new(
        kernel,
        state_dirs,
        links,
        Frontend::default(),
        Server::default(),
    );
    let deadline = clock::now() + ANSWER_TIMEOUT;
    match process
        .run(&mut Cleanup { stage, deadline }, &mut signals)
        .await?
    {
        None => Ok(()),
        Some(_) => Err(Error("interrupted; run `ikeep cleanup` again".into())),
    }
}

impl Behaviour for Cleanup {
    fn settle(&mut self, process: &mut Process, now: Time) -> Result<Next, Error> {
        let mut retry = None;
        match &mut self.stage {
            Stage::Claiming(claim) => match claim.attempt(process, now)? {
                Some(saved) => {
                    process.take_over(*saved, Role::Standby)?;
                    process.start_cleanup();
                    self.stage = Stage::Cleaning;
                }
                None => retry = claim.retry.due,
            },
            Stage::FindingPrimary => {
                if let Some(primary) = process
                    .other_owner()
                    .filter(|it| it.kind() == ProcessKind::Primary)
                {
                    process.links.send(primary, &Message::Cleanup, None);
                    self.stage = Stage::Asked(primary);
                }
            }
            Stage::Asked(primary) if !process.linked.contains_key(primary) => {
                return Err(Error(
                    "the daemon stopped; run `ikeep cleanup` again".into(),
                ));
            }
            Stage::Cleaning | Stage::Asked(_) => return Ok(Next::Wait(None)),
            Stage::Releasing(done) => {
                if (process.links.present(ProcessKind::Standby)).all(|it| done.contains(&it)) {
                    return Ok(Next::Exit);
                }
            }
        }
        if now >= self.deadline {
            let text = "another ikeep process does not answer; continue or kill it, and run \
                `ikeep cleanup` again";
            return Err(Error(text.into()));
        }
        Ok(Next::Wait(clock::earliest([retry, Some(self.deadline)])))
    }

    fn hear(
        &mut self,
        process: &mut Process,
        from: ProcessId,
        message: Message,
        _: Option<OwnedFd>,
    ) {
        match (&mut self.stage, message) {
            (Stage::Releasing(done), Message::Released) => _ = done.insert(from),
            (Stage::Releasing(_), Message::Owning { .. }) => {
                process.links.send(from, &Message::Release, None);
            }
            _ => {}
        }
    }

    fn is_open(&self, _: &Process) -> bool {
        false
    }

    fn serve(&mut self, _: &mut Process, _: Call) {}

    fn cleaned(&mut self, process: &mut Process) {
        // A standby that has just reached its deadline says so too, but it cleaned only its share.
        if matches!(self.stage, Stage::Cleaning | Stage::Asked(_)) {
            process.links.broadcast(&Message::Release, None);
            self.stage = Stage::Releasing(BTreeSet::new());
            self.deadline = clock::now() + ANSWER_TIMEOUT;
        }
    }
}
