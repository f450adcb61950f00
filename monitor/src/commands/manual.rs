//! Writes the man pages and the shell completions, for packagers.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Cli;

/// Where each shell looks, below a folder such as `/usr/local/share`.
const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "memwarden"),
    (Shell::Zsh, "zsh/site-functions", "_memwarden"),
    (Shell::Fish, "fish/vendor_completions.d", "memwarden.fish"),
];

pub fn write(share: &Path) -> Result<()> {
    let write_all = || -> std::io::Result<()> {
        let pages = share.join("man/man1");
        fs::create_dir_all(&pages)?;
        clap_mangen::generate_to(Cli::command(), pages)?;
        for (shell, folder, name) in COMPLETIONS {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "memwarden", &mut script);
            fs::create_dir_all(share.join(folder))?;
            fs::write(share.join(folder).join(name), script)?;
        }
        Ok(())
    };
    write_all().with_context(|| format!("cannot write the manual into {}", share.display()))
}
