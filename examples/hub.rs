//! Finds a model's files for the examples: in a folder, in Hugging Face's cache, or on its hub.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use hf_hub::Cache;
use indicatif::{ProgressBar, ProgressStyle};
use ureq::tls::{RootCerts, TlsConfig};

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// The file `name` in `folder`, or with no folder, that of `model` on the hub, which is downloaded
/// once. `HF_HOME`, `HF_ENDPOINT` and `HF_TOKEN` mean what they do to Hugging Face's own tools.
#[allow(dead_code, reason = "the chat example takes a whole folder")]
pub fn model_file(folder: Option<&Path>, model: &str, name: &str) -> Result<PathBuf> {
    if let Some(path) = folder.map(|folder| folder.join(name)) {
        return if path.is_file() { Ok(path) } else { Err(format!("{} is missing", path.display()).into()) };
    }
    Ok(model_folder(model, &[name])?.join(name))
}

/// A folder that has these files of `model`: that of Hugging Face's cache if it has them all, or else one beside it.
pub fn model_folder(model: &str, names: &[&str]) -> Result<PathBuf> {
    let cache = Cache::from_env();
    let cached = names.iter().map(|name| {
        Some(cache.model(model.into()).get(name)?.ancestors().nth(name.split('/').count())?.to_owned())
    });
    let own = cache.path().with_file_name("assets").join("fusegraph").join(model);
    let folder = cached.collect::<Option<Vec<_>>>().and_then(|mut folders| folders.pop()).unwrap_or(own);
    for (name, path) in names.iter().map(|name| (name, folder.join(name))).filter(|(_, path)| !path.is_file())
    {
        let endpoint = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let url = format!("{}/{model}/resolve/main/{name}", endpoint.trim_end_matches('/'));
        download(&url, env::var("HF_TOKEN").ok(), &path)
            .map_err(|why| format!("cannot download {url} ({why}); --model names a folder to use instead"))?;
    }
    Ok(folder)
}

/// Downloads with a progress bar, trusting the system's certificates. The file appears only when whole.
fn download(url: &str, token: Option<String>, path: &Path) -> Result<()> {
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let config = ureq::get(url).config().tls_config(tls).timeout_connect(Some(Duration::from_secs(30)));
    let request = token
        .iter()
        .fold(config.build(), |request, token| request.header("Authorization", format!("Bearer {token}")));
    let body = request.call()?.into_body();

    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
    let bar = body.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style);
    bar.set_message(path.file_name().unwrap_or_default().display().to_string());
    let folder = path.parent().ok_or("the cache has no folder")?;
    fs::create_dir_all(folder)?;
    let mut partial = tempfile::NamedTempFile::new_in(folder)?;
    io::copy(&mut bar.wrap_read(body.into_reader()), &mut partial)?;
    bar.finish();
    partial.persist(path)?;
    Ok(())
}
