//! Any command line, into the whack grammar, and the connections that it yields into an engine.

use ikeep::control::{Request, whack};
use ikeep::ike::{Command, Role};
use proto_tests::sim::{A, Node, World, address};

pub fn run(data: &[u8]) {
    let line = String::from_utf8_lossy(data);
    let invocation = match whack::parse(&line.split(' ').collect::<Vec<_>>()) {
        Ok(invocation) => invocation,
        Err(message) => return assert!(!message.contains(char::is_control), "{message:?}"),
    };
    for request in invocation.requests {
        let Request::Add(connection) = request else {
            continue;
        };
        let mut world = World::new(0, vec![Node::new(address(A))]);
        world.start(A, Role::Primary);
        if world.command(A, Command::Add(connection.clone())).is_ok() {
            assert_eq!(world.status(A, &connection.name).peer, &connection.peer);
            world
                .command(A, Command::Route(connection.name.clone()))
                .expect("it was added");
            let saved = world.nodes[A].store.clone();
            world
                .command(A, Command::Add(connection))
                .expect("it was added before");
            assert!(
                world.nodes[A].store == saved,
                "a repeated add changed the state"
            );
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    [
        "--psk --encrypt --name cable-0-0 --id 192.0.2.1 --host 192.0.2.1 --client 10.0.0.0/16 \
         --ikeport 4500 --to --id 192.0.2.2 --host 192.0.2.2 --client 10.1.0.0/16 --ikeport 4500 \
         --dpdaction=hold --dpddelay 30 --ipv4 --forceencaps",
        "--psk --encrypt --encaps=auto --ipv6 --name cable-v6-0-0 --id @a-0-0 --host 2001:db8::1 \
         --client fd00::/64 --ikeport 4501 --to --id @b-0-0 --host %any --client fd01::/64 \
         --encapsulation=yes",
        "--listen --debug base --ctlsocket /run/pluto/pluto.ctl",
        "--route --initiate --asynchronous --name cable-0-0",
        "--delete --rekey-ike --rekey-child --terminate --name=cable-0-0",
        "--trafficstatus --status",
        "--cert gateway",
    ]
    .map(Vec::from)
    .into()
}
