//! The command line of Libreswan's whack, as far as Submariner's gateway uses it.

#![deny(clippy::indexing_slicing, clippy::unwrap_used)]

mod definition;
#[cfg(test)]
mod tests;

use super::Request;
use crate::config::values;
use definition::Definition;

const CERTIFICATE_MODE: &str = "whack defines connections with pre-shared keys only; put one with \
    certificates in ipsec.conf or ikeep.toml";

const CERTIFICATE_FLAGS: [&str; 10] = [
    "cert",
    "ckaid",
    "ca",
    "sendcert",
    "sendca",
    "rsasig",
    "ecdsa",
    "listcerts",
    "keyid",
    "pubkeyrsa",
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Invocation {
    /// To be sent in order, up to the first that fails.
    pub requests: Vec<Request>,
    /// The connection that `--initiate` waits for, without `--asynchronous`.
    pub wait_for: Option<String>,
    pub socket: Option<String>,
}

/// One flag, and the arguments from which it may take a value.
struct Flag<'a, 'b> {
    name: &'a str,
    attached: Option<&'a str>,
    rest: &'b mut std::slice::Iter<'a, &'a str>,
}

impl Flag<'_, '_> {
    fn value<T>(&mut self, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, String> {
        let next = || {
            self.rest
                .next()
                .copied()
                .filter(|next| !next.starts_with("--"))
        };
        let text = self.attached.take().or_else(next);
        text.map_or_else(|| Err("a value is missing".into()), parse)
    }

    /// A second value would silently replace the first, as when `--to` is forgotten.
    fn set<T>(
        &mut self,
        slot: &mut Option<T>,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<(), String> {
        match slot.replace(self.value(parse)?) {
            None => Ok(()),
            Some(_) => Err("given twice".into()),
        }
    }
}

/// In the order in which they are carried out, with a definition between `Delete` and `Route`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verb {
    Listen,
    Delete,
    Add,
    Route,
    Initiate,
    RekeyIke,
    RekeyChild,
    Down,
    TrafficStatus,
    Status,
    States,
}

#[derive(Default)]
struct Line {
    verbs: Vec<Verb>,
    name: Option<String>,
    debug: Option<bool>,
    asynchronous: bool,
    socket: Option<String>,
    definition: Definition,
}

pub fn parse(args: &[&str]) -> Result<Invocation, String> {
    let mut line = Line::default();
    let mut rest = args.iter();
    while let Some(arg) = rest.next() {
        let Some(flag) = arg.strip_prefix("--") else {
            return Err(format!("unexpected argument {arg:?}"));
        };
        let (name, attached) = flag
            .split_once('=')
            .map_or((flag, None), |(a, b)| (a, Some(b)));
        let rest = &mut rest;
        (line.take(&mut Flag {
            name,
            attached,
            rest,
        }))
        .map_err(|why| format!("--{}: {why}", name.escape_debug()))?;
    }
    line.finish()
}

impl Line {
    fn take(&mut self, flag: &mut Flag<'_, '_>) -> Result<(), String> {
        match flag.name {
            "name" => flag.set(&mut self.name, values::name)?,
            "ctlsocket" | "socket" => flag.set(&mut self.socket, |path| Ok(path.into()))?,
            "debug" => flag.set(&mut self.debug, |level| match level {
                "base" | "all" => Ok(true),
                "none" => Ok(false),
                _ => Err("ikeep has base and none".into()),
            })?,
            "asynchronous" => self.asynchronous = true,
            "listen" | "rereadsecrets" | "rereadcerts" | "rereadall" => {
                self.verbs.push(Verb::Listen)
            }
            "delete" => self.verbs.push(Verb::Delete),
            "route" => self.verbs.push(Verb::Route),
            "initiate" => self.verbs.push(Verb::Initiate),
            "rekey-ike" => self.verbs.push(Verb::RekeyIke),
            "rekey-child" | "rekey-ipsec" => self.verbs.push(Verb::RekeyChild),
            "terminate" | "down" => self.verbs.push(Verb::Down),
            "trafficstatus" => self.verbs.push(Verb::TrafficStatus),
            "status" | "briefstatus" => self.verbs.push(Verb::Status),
            "showstates" => self.verbs.push(Verb::States),
            name if CERTIFICATE_FLAGS.contains(&name) => return Err(CERTIFICATE_MODE.into()),
            _ => {
                self.definition.take(flag)?;
                self.verbs.push(Verb::Add);
            }
        }
        match flag.attached {
            Some(_) => Err("takes no value".into()),
            None => Ok(()),
        }
    }

    fn finish(mut self) -> Result<Invocation, String> {
        self.verbs.sort_unstable();
        self.verbs.dedup();
        let name = || self.name.clone().ok_or("--name is missing");
        let mut requests = Vec::from_iter(self.debug.map(Request::Debug));
        for verb in &self.verbs {
            requests.push(match verb {
                Verb::Listen => Request::Listen,
                Verb::Delete => Request::Delete(name()?),
                Verb::Add => Request::Add(Box::new(self.definition.connection(name()?)?)),
                Verb::Route => Request::Route(name()?),
                Verb::Initiate => Request::Initiate(name()?),
                Verb::RekeyIke | Verb::RekeyChild => Request::Rekey {
                    name: name()?,
                    ike: *verb == Verb::RekeyIke,
                },
                Verb::Down => Request::Down(name()?),
                Verb::TrafficStatus => Request::TrafficStatus(self.name.clone()),
                Verb::States => Request::PlutoStates,
                Verb::Status if self.name.is_none() => Request::PlutoStatus,
                Verb::Status => Request::Status {
                    name: self.name.clone(),
                    json: false,
                },
            });
        }
        if requests.is_empty() {
            return Err("nothing to do; `ikeep help whack` lists the flags".into());
        }
        let waits = self.verbs.contains(&Verb::Initiate) && !self.asynchronous;
        Ok(Invocation {
            requests,
            wait_for: self.name.filter(|_| waits),
            socket: self.socket,
        })
    }
}
