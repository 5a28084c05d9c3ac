//! How the peer spoils a message before it is sealed.

use ikeep::wire::*;
use proto_tests::sim::peer;

use super::Script;

impl Script<'_> {
    /// A zero in the script leaves the message as it is.
    pub fn spoil(&mut self, header: &mut Header, payloads: &mut Vec<Payload>) {
        loop {
            let how = self.byte() % 12;
            if how == 0 {
                return;
            }
            let (at, value) = (usize::from(self.byte()), self.byte());
            let index = at.checked_rem(payloads.len());
            let other = |kind, body| Payload::Other {
                kind,
                critical: at > 127,
                body,
            };
            match (how, index) {
                (1, Some(index)) => drop(payloads.remove(index)),
                (2, Some(index)) => payloads.push(payloads[index].clone()),
                (3, Some(index)) => payloads[index] = other(payloads[index].kind(), self.bytes()),
                (4, Some(index)) => {
                    let mut body = peer::plaintext(&payloads[index..=index]).bytes.split_off(4);
                    let place = usize::from(self.byte());
                    body.iter_mut()
                        .skip(place)
                        .take(1)
                        .for_each(|byte| *byte = value);
                    payloads[index] = other(payloads[index].kind(), body);
                }
                (5, _) => payloads.push(other(value, self.bytes())),
                (6, _) => {
                    *payloads = vec![Payload::notify(NotifyKind(value.into()), &self.bytes())]
                }
                (7, _) => {
                    let kind = NotifyKind(NotifyKind::INITIAL_CONTACT.0 + u16::from(value));
                    payloads.insert(0, Payload::notify(kind, &self.bytes()));
                }
                (8, _) => header.exchange = Exchange(value),
                (9, _) => payloads.push(Payload::Vendor(b"ikeep".into())),
                (10, Some(index)) => _ = self.bend(&mut payloads[index], value),
                _ => header.id.0 = value.into(),
            }
        }
    }

    /// A change that keeps the payload well formed, which changing bytes seldom does.
    fn bend(&mut self, payload: &mut Payload, value: u8) -> Option<()> {
        match payload {
            Payload::Sa(proposals) => {
                let transforms = &mut proposals.first_mut()?.transforms;
                let kind = TransformKind(self.byte() % 9);
                if self.flag() {
                    transforms.retain(|it| it.kind != kind);
                }
                transforms.push(Transform {
                    kind,
                    id: value.into(),
                    attributes: Attributes::None,
                });
            }
            Payload::TsI(selectors) | Payload::TsR(selectors) => {
                let net = self.pick(&["0.0.0.0/0", "10.0.0.0/25", "10.1.0.0/25", "::/0"])?;
                let mut selector = peer::selector(net.parse().ok()?);
                if let TrafficSelector::Range { protocol, .. } = &mut selector {
                    *protocol = value;
                }
                if self.flag() {
                    selectors.clear();
                }
                selectors.push(selector);
            }
            _ => {}
        }
        Some(())
    }
}
