//! Addresses, prefixes and endpoints, each as one string of bytes.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use minicbor::encode::Write;
use minicbor::{CborLen, Decode, Decoder, Encode, Encoder, decode, encode};

/// The 4 or 16 bytes of an address, and then `N` more.
#[derive(Clone, Copy)]
pub struct Packed<const N: usize>(pub IpAddr, pub [u8; N]);

pub type Address = Packed<0>;
/// The further byte is its length.
pub type Prefix = Packed<1>;
/// The further bytes are the port.
pub type Endpoint = Packed<2>;

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        Self(address, [])
    }
}

impl From<&IpNet> for Prefix {
    fn from(net: &IpNet) -> Self {
        Self(net.addr(), [net.prefix_len()])
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(endpoint: SocketAddr) -> Self {
        Self(endpoint.ip(), endpoint.port().to_be_bytes())
    }
}

impl From<Endpoint> for SocketAddr {
    fn from(Packed(address, port): Endpoint) -> Self {
        Self::new(address, u16::from_be_bytes(port))
    }
}

impl<C, const N: usize> Encode<C> for Packed<N> {
    fn encode<W: Write>(
        &self,
        to: &mut Encoder<W>,
        _: &mut C,
    ) -> Result<(), encode::Error<W::Error>> {
        let written = match self.0 {
            IpAddr::V4(it) => to
                .bytes_len(4 + N as u64)?
                .writer_mut()
                .write_all(&it.octets()),
            IpAddr::V6(it) => to
                .bytes_len(16 + N as u64)?
                .writer_mut()
                .write_all(&it.octets()),
        };
        (written.and_then(|()| to.writer_mut().write_all(&self.1))).map_err(encode::Error::write)
    }
}

impl<C, const N: usize> CborLen<C> for Packed<N> {
    fn cbor_len(&self, _: &mut C) -> usize {
        // The head of a string of fewer than 24 bytes is one byte.
        1 + N + if self.0.is_ipv4() { 4 } else { 16 }
    }
}

impl<'b, C, const N: usize> Decode<'b, C> for Packed<N> {
    fn decode(from: &mut Decoder<'b>, _: &mut C) -> Result<Self, decode::Error> {
        let read = |(octets, rest): (&[u8], &[u8; N])| {
            let address = (<[u8; 4]>::try_from(octets).map(IpAddr::from))
                .or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from));
            Some(Self(address.ok()?, *rest))
        };
        (from.bytes()?.split_last_chunk().and_then(read))
            .ok_or_else(|| decode::Error::message("it is no address"))
    }
}
