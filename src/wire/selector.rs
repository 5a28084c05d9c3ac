//! Traffic Selector payloads (RFC 7296 section 3.13).

use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::ParseError;
use super::reader::{Reader, write_frame};

const IPV4_RANGE: u8 = 7;
const IPV6_RANGE: u8 = 8;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TrafficSelector {
    /// Both ends of `addresses` are of one family. Protocol 0 is any.
    Range {
        protocol: u8,
        ports: RangeInclusive<u16>,
        addresses: RangeInclusive<IpAddr>,
    },
    Other {
        lead: [u8; 2],
        body: Vec<u8>,
    },
}

impl TrafficSelector {
    pub(super) fn parse_all(mut payload: Reader<'_>) -> Result<Vec<Self>, ParseError> {
        let [count, ..] = payload.array::<4>()?;

        let selectors = (0..count)
            .map(|_| Self::parse(&mut payload))
            .collect::<Result<_, _>>()?;
        payload.finish("list of traffic selectors")?;
        Ok(selectors)
    }

    fn parse(payload: &mut Reader<'_>) -> Result<Self, ParseError> {
        let (lead @ [kind, protocol], mut body) = payload.frame()?;
        if kind != IPV4_RANGE && kind != IPV6_RANGE {
            return Ok(Self::Other {
                lead,
                body: body.rest().to_vec(),
            });
        }
        let ports = body.u16()?..=body.u16()?;
        let mut address = || match kind {
            IPV4_RANGE => body.array::<4>().map(IpAddr::from),
            _ => body.array::<16>().map(IpAddr::from),
        };
        let addresses = address()?..=address()?;
        body.finish("traffic selector")?;
        Ok(Self::Range {
            protocol,
            ports,
            addresses,
        })
    }

    pub(super) fn encode_all(selectors: &[Self], out: &mut Vec<u8>) {
        out.extend([selectors.len() as u8, 0, 0, 0]);
        selectors.iter().for_each(|selector| selector.encode(out));
    }

    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Other { lead, body } => write_frame(out, *lead, |out| out.extend(body)),
            Self::Range {
                protocol,
                ports,
                addresses,
            } => {
                let kind = if addresses.start().is_ipv4() {
                    IPV4_RANGE
                } else {
                    IPV6_RANGE
                };
                write_frame(out, [kind, *protocol], |out| {
                    out.extend(ports.start().to_be_bytes());
                    out.extend(ports.end().to_be_bytes());
                    out.extend(super::octets(*addresses.start()));
                    out.extend(super::octets(*addresses.end()));
                });
            }
        }
    }
}
