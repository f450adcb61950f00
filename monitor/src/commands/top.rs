//! `memwarden top`.

pub fn top() -> anyhow::Result<()> {
    anyhow::bail!("this build has no top")
}
