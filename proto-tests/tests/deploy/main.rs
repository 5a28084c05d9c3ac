//! What is in deploy/: `make test-image` and `make test-manifests` run these.

mod control_plane;
mod image;
mod manifests;
mod podman;
