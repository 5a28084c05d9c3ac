//! A seeded run of random operating accidents.
