//! What is in deploy/: `make test-image` and `make test-manifests` run these.

mod image;
mod manifests;
mod podman;
