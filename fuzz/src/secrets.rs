//! Any file, into the parser of ipsec.secrets.

use ikeep::config::secrets::{Item, parse};

pub fn run(data: &[u8]) {
    let outcome = |bytes: &[u8]| parse(bytes).map_err(|mistake| mistake.line);
    let parsed = outcome(data);
    let is_break = |byte: &u8| matches!(byte, b'\r' | b'\n');
    match &parsed {
        Err(line) => assert!((1..=data.split(is_break).count()).contains(line)),
        Ok(items) => {
            let empty = |item: &Item| matches!(item, Item::Psk(it) if it.key.expose().is_empty());
            assert!(!items.iter().any(empty));
        }
    }
    if !data.contains(&b'\r') {
        let lines: Vec<_> = data.split(is_break).collect();
        let from_windows = lines.join(&b"\r\n"[..]);
        assert_eq!(outcome(&from_windows), parsed);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    [
        "%any %any : PSK \"c2VjcmV0\"\n",
        "# comment\n192.0.2.1 @peer: psk 0xdeadbeef\n\ninclude /etc/ipsec.d/*.secrets\n",
        "2001:db8:: %any6 user@host\n\t: PSK 0sc2VjcmV0 # comment\r\n: PSK 0ttext\n",
        ": RSA {\n\tModulus: 0x01\n}\n0.0.0.0 : PSK 'a \"b\"'\n",
    ]
    .map(Vec::from)
    .into()
}
