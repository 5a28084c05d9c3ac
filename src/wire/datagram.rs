//! What a UDP datagram on a NAT-T port holds (RFC 3948 section 2).

/// IKE's own port, the only one on which messages have no marker.
pub const IKE_PORT: u16 = 500;
pub const NAT_T_PORT: u16 = 4500;
pub const NON_ESP_MARKER: [u8; 4] = [0; 4];
pub const KEEPALIVE: [u8; 1] = [0xff];

#[derive(Debug, PartialEq, Eq)]
pub enum Datagram<'a> {
    Ike(&'a [u8]),
    Esp,
    Keepalive,
}

impl<'a> Datagram<'a> {
    /// Sorts a datagram that arrived on `local_port`.
    pub fn classify(local_port: u16, bytes: &'a [u8]) -> Self {
        if local_port == IKE_PORT {
            Self::Ike(bytes)
        } else if bytes == KEEPALIVE {
            Self::Keepalive
        } else {
            bytes
                .strip_prefix(&NON_ESP_MARKER)
                .map_or(Self::Esp, Self::Ike)
        }
    }

    /// The datagram that carries `message` from `local_port`.
    pub fn frame(local_port: u16, message: &[u8]) -> Vec<u8> {
        let marker: &[u8] = if local_port == IKE_PORT {
            &[]
        } else {
            &NON_ESP_MARKER
        };
        [marker, message].concat()
    }
}
