//! Where a daemon's tunnels come from.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::{Config, DEFAULT_PATH, SubnetList, load};

#[derive(Debug, Clone)]
pub struct Source {
    pub path: PathBuf,
    pub list: SubnetList,
    /// The default file need not exist, since whack may add all the tunnels.
    optional: bool,
}

impl Source {
    pub fn new(named: Option<PathBuf>, data_dir: &Path) -> Self {
        let optional = named.is_none();
        let path = named.unwrap_or(DEFAULT_PATH.into());
        let list = SubnetList::new(data_dir, &path);
        Self {
            path,
            list,
            optional,
        }
    }

    /// `None` if there is no file and none is expected. A file that has had tunnels is expected.
    pub fn load(&self, had_tunnels: bool) -> Option<Config> {
        let missing =
            (self.path.symlink_metadata()).is_err_and(|it| it.kind() == ErrorKind::NotFound);
        (!missing || !self.optional || had_tunnels).then(|| load(&self.path))
    }
}
