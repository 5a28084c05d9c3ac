//! Scripts of mostly honest peers. A zero after a message's step leaves it unspoiled.

use super::HYBRID;
use super::Step::{self, *};

type Steps<'a> = &'a [(Step, &'a [u8])];

const ANSWER: (Step, &[u8]) = (Answer, &[0]);
const CALL: (Step, &[u8]) = (Call, &[0]);
const AUTH: (Step, &[u8]) = (Ask, &[0, 0]);
const INITIATE: (Step, &[u8]) = (Operate, &[0, 0]);
const REKEY_CHILD: (Step, &[u8]) = (Operate, &[0, 1]);
const REKEY_IKE: (Step, &[u8]) = (Operate, &[0, 2]);

/// With ML-KEM, a call and the answer to one each take a further exchange.
const HYBRID_OPENINGS: [Steps; 2] = [
    &[(Call, &[0, 0]), AUTH],
    &[INITIATE, ANSWER, ANSWER, ANSWER],
];

const OPENINGS: [Steps; 8] = [
    &[CALL, AUTH],
    &[INITIATE, ANSWER, ANSWER],
    &[(ChangePeer, &[2, 3]), CALL, (Forge, &[21, 16]), AUTH],
    &[(Define, &[2, 0, 2, 1, 4, 0, 1]), ANSWER, ANSWER],
    &[(Define, &[0, 0, 8, 1, 0, 0]), CALL, AUTH],
    &[(Call, &[9, 0, 0, 0]), AUTH],
    &[INITIATE, (Answer, &[7, 0, 6, 1, 9, 0]), ANSWER, ANSWER],
    &[
        INITIATE,
        (Answer, &[6, 0, 17, 2, 0, 31, 0]),
        (Answer, &[6, 0, 14, 0, 0]),
        CALL,
        AUTH,
    ],
];

const SEQUELS: [Steps; 25] = [
    &[(Ask, &[1, 1, 0]), (Ask, &[6, 0]), (Repeat, &[])],
    &[(Ask, &[2, 0, 1, 0]), (Ask, &[4, 0, 0])],
    &[(Ask, &[3, 0]), (ChangePeer, &[1, 0]), (Ask, &[5, 0])],
    &[REKEY_CHILD, (Ask, &[2, 0, 0, 0])],
    &[REKEY_IKE, (Ask, &[3, 0]), (ChangePeer, &[1, 0])],
    &[(Operate, &[0, 4]), (Wait, &[2])],
    &[REKEY_CHILD, (Restart, &[1, 0]), (DisturbKernel, &[3, 0])],
    &[REKEY_IKE, (Answer, &[6, 0, 17, 2, 0, 31, 0])],
    &[(ChangePeer, &[0, 1, 7]), (Ask, &[6, 0]), CALL, AUTH],
    &[(Restart, &[0, 1]), CALL, AUTH],
    &[(Restart, &[1, 1]), (Wait, &[6]), (Wait, &[6]), (Wait, &[6])],
    &[(Restart, &[0, 4, 1, 0]), REKEY_CHILD],
    &[(DisturbHost, &[0, 1, 0]), (ChangePeer, &[3, 1])],
    &[(DisturbHost, &[2]), REKEY_CHILD],
    &[(DisturbHost, &[1]), (Wait, &[5]), (DisturbHost, &[1])],
    &[(Crowd, &[0]), (Call, &[0, 0]), AUTH],
    &[REKEY_IKE, (Answer, &[6, 0, 43, 0, 0]), (Wait, &[3])],
    &[REKEY_CHILD, (Answer, &[6, 0, 44, 0, 0]), (Wait, &[3])],
    &[REKEY_CHILD, (Answer, &[6, 0, 17, 2, 0, 31, 0])],
    &[
        (Ask, &[3, 10, 0, 3, 1, 1, 0]),
        (Ask, &[1, 1, 10, 2, 6, 3, 1, 0]),
    ],
    &[
        (Ask, &[1, 0, 10, 2, 0, 0, 1, 10, 3, 0, 0, 1, 0]),
        (Wait, &[3]),
    ],
    &[(Ask, &[1, 0, 0]), (Wait, &[3]), ANSWER, (Wait, &[4])],
    &[(Wait, &[5]), CALL, AUTH, (Ask, &[6, 0]), (Wait, &[5])],
    &[
        REKEY_IKE,
        (Wait, &[1]),
        ANSWER,
        ANSWER,
        (Answer, &[6, 0, 44, 0, 0]),
    ],
    &[
        REKEY_CHILD,
        (Wait, &[1]),
        (Answer, &[6, 0, 38, 0, 0]),
        (Ask, &[2, 0, 0, 0]),
        (Answer, &[6, 0, 14, 0, 0]),
    ],
];

pub fn seeds() -> Vec<Vec<u8>> {
    let classic = OPENINGS.iter().map(|it| (it, 0));
    let openings = classic.chain(HYBRID_OPENINGS.iter().map(|it| (it, HYBRID)));
    let scripts = openings.flat_map(|(opening, setup)| {
        SEQUELS.map(|sequel| {
            (
                [opening, sequel, &[ANSWER, ANSWER, (Wait, &[3])]].concat(),
                setup,
            )
        })
    });
    let encode = |(step, arguments): (Step, &[u8])| [&[step as u8], arguments].concat();
    (scripts.zip(0..))
        .map(|((steps, setup), count): (_, usize)| {
            [(count as u8 & !HYBRID) | setup]
                .into_iter()
                .chain(steps.into_iter().flat_map(encode))
                .collect()
        })
        .collect()
}
