//! Writes the man pages and the shell completions, for packagers.

pub fn write(_: &std::path::Path) -> anyhow::Result<()> {
    anyhow::bail!("this build has no manual")
}
