//! What the peer does: each step picks what an honest one would send.

use ikeep::crypto::{Algorithm, Group, PrivateKey};
use ikeep::wire::*;
use proto_tests::sim::peer::{self, Session};
use proto_tests::sim::*;

use super::Script;

impl Script<'_> {
    fn request(&mut self, exchange: Exchange, mut payloads: Vec<Payload>) -> Option<Vec<Payload>> {
        let mut header = self.peer.header(exchange);
        self.spoil(&mut header, &mut payloads);
        if self.fragments < 2 {
            return self.peer.request_as(&mut self.world, header, &payloads);
        }
        let fragments = self.peer.fragments(header, &payloads, self.fragments);
        let send = |fragment: &Vec<u8>| self.peer.send(&mut self.world, fragment);
        let response = fragments.iter().filter_map(send).last()?;
        self.peer.session().next_id += 1;
        self.peer
            .learn_secret(header, &payloads, &response.payloads);
        Some(response.payloads)
    }

    fn switch_to(&mut self, session: Option<Session>) {
        self.earlier.extend(self.peer.session.clone());
        self.peer.session = session.or(self.peer.session.take());
    }

    /// Sends an IKE_SA_INIT message, which answers `theirs` if that is given.
    fn open(&mut self, key: PrivateKey, mut ours: Message, theirs: Option<Message>) -> Option<()> {
        self.spoil(&mut ours.header, &mut ours.payloads);
        self.switch_to(None);
        let mut response = self.peer.send(&mut self.world, &ours.encode());
        let asked = response.as_ref().map(|it| it.payloads.as_slice());
        if let Some(cookie) = peer::notify(asked.unwrap_or_default(), NotifyKind::COOKIE) {
            ours.payloads.insert(0, Payload::Notify(cookie.clone()));
            self.spoil(&mut ours.header, &mut ours.payloads);
            response = self.peer.send(&mut self.world, &ours.encode());
        }
        let ours = Message::parse(&ours.encode()).ok()?;
        self.peer.finish_init(&key, &ours, &theirs.or(response)?)
    }

    pub fn call(&mut self) -> Option<()> {
        let (key, request) = self.peer.init_request();
        self.open(key, request, None)?;
        self.peer.suite.kem?;
        let request = vec![self.peer.kem_request()];
        self.request(Exchange::IKE_INTERMEDIATE, request).map(drop)
    }

    /// Sends the second request of a CREATE_CHILD_SA, if the response asks for one and the script agrees.
    fn follow_up(&mut self, response: &[Payload]) -> Option<()> {
        let request = self
            .peer
            .follow_up_request(response)
            .filter(|_| !self.flag())?;
        self.request(Exchange::IKE_FOLLOWUP_KE, request).map(drop)
    }

    pub fn answer(&mut self) -> Option<()> {
        let mut request = self.peer.next_request(&mut self.world, secs(1))?;
        if request.header.exchange == Exchange::IKE_SA_INIT {
            let (key, response) = self.peer.init_response(&request)?;
            return self.open(key, response, Some(request));
        }
        let (mut payloads, key) = self.peer.response(&request);
        self.spoil(&mut request.header, &mut payloads);
        self.peer.respond(&mut self.world, &request, &payloads);
        if key.is_some() && self.peer.suite.kem.is_some() {
            self.answer();
        }
        let next = self
            .peer
            .successor(&key?, &payloads, &request.payloads, false);
        self.switch_to(next);
        Some(())
    }

    /// Changes where the peer is, what it knows or how it speaks.
    pub fn change_peer(&mut self) -> Option<()> {
        match self.byte() % 5 {
            0 => self.peer.path.local = self.endpoint(),
            1 => {
                let session = self.pick(&self.earlier.clone());
                self.switch_to(session);
            }
            2 => self.fragments = u16::from(self.byte() % 8),
            3 => self.peer.psk = self.psk()?,
            _ => self.peer.id = self.identity()?,
        }
        Some(())
    }

    /// A request on the current IKE SA.
    pub fn ask(&mut self) -> Option<()> {
        self.peer.session.as_ref()?;
        let (exchange, payloads) = match self.byte() % 7 {
            0 => (Exchange::IKE_AUTH, self.peer.auth_request()),
            1 => {
                let subnets = connection(B, A, usize::from(self.byte() % 3)).subnets;
                (Exchange::CREATE_CHILD_SA, self.peer.child_request(subnets))
            }
            2 => {
                let (spi, _) = self.pick(&self.peer.children.clone())?;
                let mut payloads = self.peer.rekey_request(spi);
                if self.flag() {
                    self.peer.add_pfs(&mut payloads, Group::ALL[0]);
                }
                (Exchange::CREATE_CHILD_SA, payloads)
            }
            3 => {
                let (key, ours) = self.peer.ike_rekey_request();
                let theirs = self.request(Exchange::CREATE_CHILD_SA, ours.clone())?;
                self.follow_up(&theirs);
                let next = self.peer.successor(&key, &ours, &theirs, true);
                self.switch_to(next);
                return Some(());
            }
            4 => {
                let (spi, _) = self.pick(&self.peer.children.clone())?;
                (Exchange::INFORMATIONAL, vec![peer::delete(&[spi])])
            }
            5 => (Exchange::INFORMATIONAL, vec![peer::delete(&[])]),
            _ => (Exchange::INFORMATIONAL, Vec::new()),
        };
        let response = self.request(exchange, payloads)?;
        self.follow_up(&response)
    }
}
