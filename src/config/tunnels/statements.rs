//! Cuts TOML into headings and assignments, each of which can be parsed by itself.

use std::iter::Peekable;

use toml_parser::Source;
use toml_parser::lexer::{Lexer, TokenKind};

/// Room for a list of 65,536 subnets, each on a line of its own with a comment.
const MAX_TOKENS: usize = 400_000;
/// Dots, equals signs and opening brackets, each of which can cost the parser a kilobyte.
const MAX_STRUCTURE: usize = 4096;

pub(super) struct Statement<'a> {
    pub start: usize,
    pub text: &'a str,
    /// Whether it is small enough to be given to the parser.
    pub fits: bool,
}

pub(super) struct Statements<'a> {
    text: &'a str,
    tokens: Peekable<Lexer<'a>>,
}

impl<'a> Statements<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let tokens = Source::new(text).lex().peekable();
        Self { text, tokens }
    }

    /// Whether the line at this offset cannot be inside the open bracket, which was then never
    /// closed. No setting has a list within a list, and no list has an assignment in it.
    fn starts_afresh(&self, line: usize, in_list: bool) -> bool {
        let line = self.text.get(line..).unwrap_or_default();
        let line = line.trim_start_matches([' ', '\t']);
        let in_key =
            |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.' | ' ' | '\t');
        line.starts_with('[') || (in_list && line.trim_start_matches(in_key).starts_with('='))
    }
}

impl<'a> Iterator for Statements<'a> {
    type Item = Statement<'a>;

    fn next(&mut self) -> Option<Statement<'a>> {
        use TokenKind::*;
        let blank = |kind| matches!(kind, Whitespace | Comment | Newline | Eof);
        while self.tokens.next_if(|token| blank(token.kind())).is_some() {}
        let start = self.tokens.peek()?.span().start();
        let (mut end, mut tokens, mut structure) = (start, 0, 0);
        let (mut lists, mut tables) = (0_usize, 0_usize);
        while let Some(token) = self.tokens.next() {
            let (kind, span) = (token.kind(), token.span());
            match kind {
                LeftSquareBracket => lists += 1,
                RightSquareBracket => lists = lists.saturating_sub(1),
                LeftCurlyBracket => tables += 1,
                RightCurlyBracket => tables = tables.saturating_sub(1),
                Newline if lists + tables == 0 || self.starts_afresh(span.end(), lists > 0) => {
                    break;
                }
                _ => {}
            }
            if matches!(kind, Dot | Equals | LeftSquareBracket | LeftCurlyBracket) {
                structure += 1;
            }
            if !blank(kind) {
                end = span.end();
            }
            tokens += 1;
        }
        Some(Statement {
            start,
            text: self.text.get(start..end)?,
            fits: tokens <= MAX_TOKENS && structure <= MAX_STRUCTURE,
        })
    }
}
