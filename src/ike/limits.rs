//! Bounds on what peers and strangers can make the engine hold. SECURITY.md lists them.

/// Half-open SAs from which on a new initiator must first return a cookie.
pub const COOKIE_THRESHOLD: usize = 128;
/// Above the cookie threshold, so that forged packets cannot use up a real source's share.
pub const HALF_OPEN_PER_SOURCE: usize = 256;
/// Beyond it the oldest gives way.
pub const HALF_OPEN: usize = 1024;
/// Half-open SAs that hold some fragments of IKE_AUTH. Beyond it the oldest has to be sent anew.
pub const HALF_OPEN_REASSEMBLIES: usize = 64;
/// Slow key exchanges and checks of certificates in the queue from which on a cookie is needed too.
pub const SLOW_AGREEMENTS_COOKIE: usize = 8;
/// Those of either kind beyond which only configured addresses are served.
pub const SLOW_AGREEMENTS_STRANGERS: usize = 32;
pub const SLOW_AGREEMENTS: usize = 256;
/// Answers a second to IKE_SA_INIT: this many to configured addresses, and as many to all others.
pub const UNAUTHENTICATED_REPLIES: u32 = 5000;
pub const INIT_MESSAGE_BYTES: usize = 4096;
/// A protected message, whole or put together from fragments.
pub const MESSAGE_BYTES: usize = 16 * 1024;
pub const FRAGMENTS: u16 = 64;
/// Cookie and INVALID_KE_PAYLOAD rounds in one attempt to connect.
pub const INIT_RESTARTS: u8 = 6;

pub const NAME_BYTES: usize = 255;
pub const CONNECTIONS: usize = 65_536;
/// Under other names or to other peers. A change to one of them looks at them all.
pub const CONNECTIONS_PER_SUBNETS: usize = 64;
/// Proposals that a connection may configure, for IKE and for ESP each.
pub const CONFIGURED_PROPOSALS: usize = 16;
/// Children in use for one connection, which also bounds those of an IKE SA.
pub const CHILDREN_PER_CONNECTION: usize = 32;
/// Subnets on each side of one child. With a triggering packet's they still fit a message.
pub const SELECTORS: usize = 127;
/// Different groups of subnets in which a peer may have children for one connection.
pub const BUNDLES_PER_CONNECTION: usize = 8;
/// Interfaces, and pairs of a local and an exempt subnet, in ikeep.toml.
pub const INTERFACES: usize = 4096;
pub const EXEMPTIONS: usize = 65_536;
/// Closed children that a peer may have lingering, besides two for each connection.
pub const LINGERING_CHILDREN: usize = 64;
/// A peer may have one more for each further connection, up to the second limit.
pub const IKE_SAS_PER_PEER: usize = 8;
pub const MOST_IKE_SAS_PER_PEER: usize = 64;
/// Rekeyed IKE SAs that are kept to answer retransmissions.
pub const RETIRED_IKE_SAS: usize = 3;
/// SPIs in one Delete that ikeep sends.
pub const DELETES_PER_MESSAGE: usize = 100;
/// Peers that are told of a failure which cannot be pinned on one of them.
pub const PEERS_BLAMED: usize = 16;
/// Peers that are tried for one identity.
pub const PEERS_PER_IDENTITY: usize = 64;
/// Of those, the ones against whose CAs a caller's certificate is checked.
pub const PEERS_PER_CERTIFICATE: usize = 8;
/// Without ESN the sequence number has 32 bits.
pub const PACKETS_WITHOUT_ESN: u64 = 1 << 31;
