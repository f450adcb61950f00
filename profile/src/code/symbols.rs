//! Names the functions of a stack.

use std::collections::HashMap;

use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{CodeInfo, Input, Symbolized, Symbolizer};

use super::{Code, Frame, Stack};

/// The libraries that take memory on their callers' behalf, by how their names start.
const RUNTIMES: [&str; 10] = [
    "libc.so",
    "libc-",
    "ld-",
    "libstdc++",
    "libc++",
    "libjemalloc",
    "libtcmalloc",
    "libcuda.so",
    "libcudart",
    "libmemwarden",
];

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Function {
    /// `[module]` where there is no symbol. It holds no control character and no semicolon.
    pub name: String,
    /// The source file and the line of the call, where there is debug information.
    pub place: Option<(String, u32)>,
    pub is_runtime: bool,
}

/// Names come from other people's files, and go to terminals and into formats with separators.
fn plain(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, ';' | '\u{fffe}' | '\u{ffff}'), "_")
}

impl Function {
    pub fn named(name: &str) -> Self {
        Self { name: plain(name), ..Self::default() }
    }
}

pub struct Symbols<'a> {
    code: &'a Code,
    symbolizer: Symbolizer,
    known: HashMap<Frame, Vec<Function>>,
}

impl<'a> Symbols<'a> {
    pub fn new(code: &'a Code) -> Self {
        Self {
            code,
            symbolizer: Symbolizer::builder().enable_auto_reload(false).build(),
            known: HashMap::new(),
        }
    }

    /// The outermost first, with inlined ones. A run of nameless frames in one module is one.
    pub fn functions(&mut self, stack: &Stack) -> Vec<Function> {
        let mut functions = Vec::new();
        for frame in stack.frames.iter().rev() {
            if !self.known.contains_key(frame) {
                self.known.insert(*frame, self.look_up(*frame));
            }
            functions.extend_from_slice(&self.known[frame]);
        }
        functions.dedup_by(|one, other| one == other && one.name.starts_with('['));
        functions
    }

    fn look_up(&self, (module, offset): Frame) -> Vec<Function> {
        let module = &self.code.modules[module];
        let is_runtime = RUNTIMES.iter().any(|start| module.name.starts_with(start));
        let function = |name: &str, at: Option<&CodeInfo<'_>>| Function {
            place: at.and_then(|at| Some((plain(&at.file.to_string_lossy()), at.line?))),
            is_runtime,
            ..Function::named(name)
        };
        let find = |debug_syms| {
            let source = Source::Elf(Elf { debug_syms, ..Elf::new(module.path()?) });
            let found = self.symbolizer.symbolize_single(&source, Input::FileOffset(offset));
            let Ok(Symbolized::Sym(symbol)) = found else { return None };
            let inlined = symbol.inlined.iter().map(|it| function(&it.name, it.code_info.as_ref()));
            let outer = function(&symbol.name, symbol.code_info.as_deref());
            Some([outer].into_iter().chain(inlined).collect())
        };
        // libc's debug information is slow to unpack, and says nothing about whose memory it is.
        let found = if is_runtime { find(false) } else { find(true).or_else(|| find(false)) };
        found.unwrap_or_else(|| vec![function(&format!("[{}]", module.name), None)])
    }
}
