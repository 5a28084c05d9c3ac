//! What all of ipsec.conf says, kept current with its files, the NSS database and the node's addresses.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::files::Reading;
use super::settings::{Draft, Sections, Settings};
use super::syntax::{self, Heading, Section};
use super::{Addresses, Definition, other_keys};
use crate::config::Error;
use crate::config::nss::{self, Database};
use crate::ike::limits;

#[derive(Debug, Default)]
pub struct Conf {
    pub definitions: BTreeMap<String, Definition>,
    /// The mistakes that belong to no connection.
    pub errors: Vec<Error>,
    /// A section that is not among the definitions is really not there.
    pub is_complete: bool,
    /// As `config setup` names it.
    pub secrets_file: Option<String>,
}

pub struct Reader {
    path: PathBuf,
    /// It overrules `config setup`.
    nss_folder: Option<PathBuf>,
    reading: Reading,
    nss: Database,
    pub conf: Conf,
}

impl Reader {
    /// It has read nothing yet.
    pub fn new(path: &Path, nss_folder: Option<PathBuf>) -> Self {
        Self {
            path: path.into(),
            nss_folder,
            reading: Reading::default(),
            nss: Database::new(nss::DEFAULT_FOLDER.as_ref()),
            conf: Conf::default(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Reads the files, and tells whether it has worked out `conf` anew. It does so if they or the NSS
    /// database have changed, and with `anyway`, as when an address or a route may have.
    pub fn refresh(&mut self, anyway: bool) -> bool {
        let reading = self.reading.next(&self.path);
        let (is_same, is_outdated) = (reading.is_same_as(&self.reading), self.nss.is_outdated());
        self.reading = reading;
        if is_same && !is_outdated && !anyway {
            return false;
        }
        let sections = &self.reading.sections;
        let named = setup(sections).get("nssdir").map(Path::new);
        let folder = self
            .nss_folder
            .as_deref()
            .or(named)
            .unwrap_or(nss::DEFAULT_FOLDER.as_ref());
        if is_outdated || folder != self.nss.folder() {
            self.nss = Database::new(folder);
        }
        self.conf = Conf::new(sections, &Addresses::of_this_node(), &mut self.nss);
        self.conf.errors.extend_from_slice(&self.reading.errors);
        self.conf.is_complete &= self.reading.errors.is_empty() && !self.reading.is_partial;
        true
    }
}

fn merged<'a>(sections: &'a [Rc<Section>], heading: &Heading, all: &Sections<'a>) -> Settings<'a> {
    let mut settings = Settings::default();
    (sections.iter().filter(|it| it.heading == *heading)).for_each(|it| settings.add(it, all));
    settings
}

fn setup(sections: &[Rc<Section>]) -> Settings<'_> {
    merged(sections, &Heading::Setup, &Sections::new())
}

impl Conf {
    /// For a text by itself, whose `include` lines are passed over.
    pub fn of_text(text: &str, node: &Addresses, nss: &mut Database) -> Result<Self, Error> {
        let items = syntax::parse("ipsec.conf".as_ref(), text)?.into_iter();
        let sections = items.filter_map(|item| match item {
            syntax::Item::Section(section) => Some(section),
            syntax::Item::Include { .. } => None,
        });
        Ok(Self::new(&Vec::from_iter(sections), node, nss))
    }

    fn new(sections: &[Rc<Section>], node: &Addresses, nss: &mut Database) -> Self {
        let conns = || {
            sections.iter().filter_map(|it| match &it.heading {
                Heading::Conn(name) => Some((name.as_str(), &**it)),
                _ => None,
            })
        };
        let all: Sections<'_> = conns().collect();
        let (setup, defaults) = (setup(sections), merged(sections, &Heading::Defaults, &all));
        let against_certificates = setup.find_fault(other_keys::objection_to_setup);
        let (mut definitions, mut room) =
            (BTreeMap::<String, Definition>::new(), limits::CONNECTIONS);
        let mut certificates = BTreeMap::new();
        for (name, section) in conns() {
            if let Some(first) = definitions.get_mut(name) {
                first.outcome = Err(section
                    .error(section.line, "another `conn` has this name")
                    .into());
                continue;
            }
            let mut definition =
                Definition::new(name, Draft::new(section, &defaults, &all), node, nss, room);
            room -= definition.pairs.len();
            if let Ok(sound) = &definition.outcome
                && let Some((credentials, connection)) =
                    sound.credentials.as_ref().zip(sound.connections.first())
            {
                let known = certificates
                    .entry(connection.peer.clone())
                    .or_insert_with(|| credentials.clone());
                let why =
                    "an earlier `conn` has the same ends and IDs, and other certificates or CAs";
                let clash = (known != credentials).then(|| section.error(section.line, why));
                if let Some(error) = against_certificates.clone().or(clash) {
                    definition.outcome = Err(error.into());
                }
            }
            definitions.insert(name.into(), definition);
        }
        let unknown = sections.iter().filter(|it| it.heading == Heading::Unknown);
        let mut errors = Vec::from_iter(unknown.filter_map(|it| it.syntax_error()));
        let is_complete = errors.is_empty();
        errors.extend(setup.mistake.clone());
        Self {
            definitions,
            errors,
            is_complete,
            secrets_file: setup.get("secretsfile").map(String::from),
        }
    }
}
