//! The environment variables that steer the CUDA back end with no rebuild. They are read once.

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, io};

use fusegraph_codegen::cuda::{HEADERS, Headers, translation_unit};

use super::health::Switch;
use crate::error::{Error, Result, ensure, error};

const DISABLE: &str = "FUSEGRAPH_CUDA_DISABLE";
const TEMPLATES: &str = "FUSEGRAPH_CUDA_TEMPLATES";
pub(super) const TILE: &str = "FUSEGRAPH_CUDA_TILE";

pub(super) struct Settings {
    pub disabled: Vec<Switch>,
    pub tile: TileChoice,
    /// The path and the text of each template that replaces a built-in one.
    templates: Vec<(&'static str, String)>,
}

#[derive(PartialEq)]
pub(super) enum TileChoice {
    CostModel,
    /// The same, but tuning times every legal tile.
    All,
    Named(String),
}

impl Settings {
    pub fn get() -> Result<&'static Self> {
        static SETTINGS: LazyLock<Result<Settings>> = LazyLock::new(Settings::read);
        SETTINGS.as_ref().map_err(Clone::clone)
    }

    fn read() -> Result<Self> {
        let text = |name| env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_lowercase();
        let (disable, folder) = (text(DISABLE), env::var_os(TEMPLATES).filter(|it| !it.is_empty()));
        let words = disable.split([',', ' ']).filter(|word| !word.is_empty());
        Ok(Self {
            disabled: words.map(switch).collect::<Result<_>>()?,
            tile: match &*text(TILE) {
                "" => TileChoice::CostModel,
                "all" => TileChoice::All,
                name => TileChoice::Named(name.into()),
            },
            templates: folder.map(|folder| templates(folder.as_ref())).transpose()?.unwrap_or_default(),
        })
    }

    /// A translation unit that defines `kernels`, which call only the templates in `headers`.
    pub fn translation_unit(&self, headers: Headers, kernels: &[String]) -> String {
        let replacement = |path: &str| self.templates.iter().find(|it| it.0 == path).map(|it| &*it.1);
        translation_unit(headers, replacement, kernels.iter().map(String::as_str))
    }
}

fn switch(word: &str) -> Result<Switch> {
    Switch::ALL.into_iter().find(|switch| switch.name() == word).ok_or_else(|| {
        error!(
            Input,
            "{DISABLE} has {word:?}: expected a list of {}",
            Switch::ALL.map(Switch::name).join(", ")
        )
    })
}

fn templates(folder: &Path) -> Result<Vec<(&'static str, String)>> {
    let mut found = Vec::new();
    for &(_, path, _) in HEADERS {
        match fs::read_to_string(folder.join(path)) {
            Ok(text) => found.push((path, text)),
            Err(why) if why.kind() == io::ErrorKind::NotFound => {}
            Err(why) => return Err(Error::io(why).within(folder.join(path).display()).within(TEMPLATES)),
        }
    }
    ensure!(
        !found.is_empty(),
        Input,
        "{TEMPLATES} is {folder:?}, which has no template such as mma/tile.cuh"
    );
    Ok(found)
}
