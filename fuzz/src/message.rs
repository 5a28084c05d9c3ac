//! Any datagram, into the message parser.

use ikeep::wire::{Datagram, Header, Message, NAT_T_PORT};

pub fn run(data: &[u8]) {
    if let Datagram::Ike(message) = Datagram::classify(NAT_T_PORT, data) {
        assert_eq!(Datagram::frame(NAT_T_PORT, message), data);
    }
    let Ok(message) = Message::parse(data) else {
        return;
    };
    assert_eq!(Header::parse(data), Ok(message.header));
    // Reserved bits are not kept, so only the length and the meaning must come back.
    let encoded = message.encode();
    assert_eq!(encoded.len(), data.len());
    assert_eq!(Message::parse(&encoded), Ok(message));
}

pub fn seeds() -> Vec<Vec<u8>> {
    proto_tests::sim::samples::messages(64)
        .iter()
        .map(Message::encode)
        .collect()
}
