//! How we prove who we are in IKE_AUTH (RFC 7296 section 2.15, RFC 7427).

use std::sync::Arc;

use super::Handshake;
use crate::crypto::Secret;
use crate::ike::{Cause, Identity, Signed, Unsigned};
use crate::pki::Credentials;
use crate::wire::{Auth, Cert, Payload};

pub enum Proof {
    Psk(Secret),
    Signature(Arc<Credentials>, Vec<u8>),
}

impl TryFrom<Signed> for Proof {
    type Error = Cause;

    fn try_from(signed: Signed) -> Result<Self, Cause> {
        let auth = signed.auth.map_err(Cause::OwnCertificate)?;
        Ok(Self::Signature(signed.credentials, auth))
    }
}

impl Proof {
    /// What a session takes its fingerprint of.
    pub fn key(&self) -> &[u8] {
        match self {
            Self::Psk(psk) => psk.expose(),
            Self::Signature(credentials, _) => &credentials.trust.digest,
        }
    }
}

impl Handshake {
    pub fn unsigned(&self, local: &Identity, credentials: &Arc<Credentials>) -> Unsigned {
        let id = local.to_wire_with(&credentials.own.certificate);
        Unsigned {
            credentials: credentials.clone(),
            octets: self.signed_octets(self.sa.initiator, &id),
            hashes: self.hashes,
        }
    }

    /// The payloads from our ID to our AUTH.
    pub fn prove(&self, local: &Identity, remote: &Identity, proof: &Proof) -> Vec<Payload> {
        let initiator = self.sa.initiator;
        let (id, between, auth) = match proof {
            Proof::Psk(psk) => {
                let id = local.to_wire();
                let mac = (self.sa.suite.prf).psk_auth(psk, &self.signed_octets(initiator, &id));
                let wish = initiator.then(|| Payload::IdR(remote.to_wire()));
                (
                    id,
                    Vec::from_iter(wish),
                    Auth {
                        method: Auth::SHARED_KEY,
                        data: mac.expose().to_vec(),
                    },
                )
            }
            // No IDr goes with it, since the peer may answer under any name that its certificate has.
            Proof::Signature(credentials, signature) => {
                let chain = credentials
                    .own
                    .chain()
                    .map(|it| Payload::Cert(Cert::x509(&it.der)));
                let request =
                    initiator.then(|| Payload::CertReq(Cert::x509(&credentials.trust.request())));
                (
                    local.to_wire_with(&credentials.own.certificate),
                    chain.chain(request).collect(),
                    Auth {
                        method: Auth::SIGNATURE,
                        data: signature.clone(),
                    },
                )
            }
        };
        let id = if initiator {
            Payload::IdI(id)
        } else {
            Payload::IdR(id)
        };
        [id].into_iter()
            .chain(between)
            .chain([Payload::Auth(auth)])
            .collect()
    }
}
