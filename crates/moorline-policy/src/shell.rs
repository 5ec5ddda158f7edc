//! Splits a command line into all the commands that it would run.

use tree_sitter::{Node, Parser};

use crate::wrappers::{self, InnerScript};

/// How deep `bash -c` and `eval` are followed.
const MAX_NESTING: usize = 8;
/// How deep subshells are followed. Each holds the text of all within it, so the work grows with the square of this.
const MAX_SUBSHELLS: usize = 64;
const MAX_STEPS: usize = 10_000;

#[derive(Debug, Default)]
pub(crate) struct Script {
    /// In the order in which they are written.
    pub(crate) steps: Vec<Step>,
    /// Some of it could not be understood, so allowing each of its commands does not allow the whole.
    pub(crate) is_partly_unknown: bool,
    /// It is past a limit, so it may run commands that are not among the steps.
    pub(crate) is_too_intricate: bool,
}

#[derive(Debug)]
pub(crate) enum Step {
    /// Its words with their quotes removed, and then those of each command that it wraps.
    Command(Vec<Vec<String>>),
    /// A command that only runs a script, whose steps follow.
    Interpreter(Vec<Vec<String>>),
    SubshellBegins,
    SubshellEnds,
    ReadsFrom(String),
    WritesTo(String),
}

impl Script {
    pub(crate) fn parse(line: &str) -> Self {
        let mut script = Self::default();
        script.add(line, 0);
        script
    }

    fn add(&mut self, line: &str, depth: usize) {
        if depth > MAX_NESTING {
            self.is_too_intricate = true;
            return;
        }
        let mut parser = Parser::new();
        let is_ready = parser.set_language(&tree_sitter_bash::LANGUAGE.into()).is_ok();
        let tree = is_ready.then(|| parser.parse(line, None)).flatten();
        if tree.as_ref().is_none_or(|tree| tree.root_node().has_error()) {
            self.add_fragments(line);
        }
        // Without recursion, since the line may nest without limit.
        // `None` marks where a subshell ends.
        let mut pending = Vec::from_iter(tree.as_ref().map(|tree| Some(tree.root_node())));
        let mut open_subshells = 0;
        while let Some(next) = pending.pop() {
            if open_subshells > MAX_SUBSHELLS || self.steps.len() > MAX_STEPS {
                self.is_too_intricate = true;
                return;
            }
            let Some(node) = next else {
                open_subshells -= 1;
                self.steps.push(Step::SubshellEnds);
                continue;
            };
            if ["subshell", "command_substitution", "process_substitution"].contains(&node.kind()) {
                open_subshells += 1;
                self.steps.push(Step::SubshellBegins);
                pending.push(None);
            }
            self.visit(node, line, depth);
            let first_child = pending.len();
            pending.extend(node.named_children(&mut node.walk()).map(Some));
            pending[first_child..].reverse();
        }
    }

    /// For a line that does not parse: takes every piece between separators for a command. A shell runs the lines
    /// before a syntax error, and the grammar may not know all that a shell does.
    fn add_fragments(&mut self, line: &str) {
        self.is_partly_unknown = true;
        let fragments = line.split(['\n', ';', '&', '|', '(', ')', '`', '\'', '"']);
        for fragment in fragments.filter(|fragment| !fragment.trim().is_empty()) {
            if self.steps.len() > MAX_STEPS {
                self.is_too_intricate = true;
                return;
            }
            let (layers, inner) =
                wrappers::unwrap(fragment.split_whitespace().map(Into::into).collect());
            self.is_too_intricate |= matches!(inner, InnerScript::OutOfReach);
            self.steps.push(Step::Command(layers));
        }
    }

    fn visit(&mut self, node: Node<'_>, line: &str, depth: usize) {
        match node.kind() {
            "command" => self.add_command(node, line, depth),
            "declaration_command" | "unset_command" | "test_command" => {
                let words = text(node, line).split_whitespace().map(Into::into).collect();
                self.steps.push(Step::Command(vec![words]));
            }
            "variable_assignment" => {
                self.is_partly_unknown |= wrappers::changes_programs(text(node, line))
            }
            "file_redirect" => self.add_redirection(node, line),
            _ => {}
        }
    }

    fn add_command(&mut self, command: Node<'_>, line: &str, depth: usize) {
        let statement = command.parent().filter(|parent| parent.kind() == "redirected_statement");
        let redirections = statement.map(|it| children(it, "redirect")).unwrap_or_default();
        // The grammar takes the words after a redirection for more of its targets.
        let later =
            redirections.iter().flat_map(|it| children(*it, "destination").into_iter().skip(1));
        let nodes = children(command, "name").into_iter().chain(children(command, "argument"));
        let words = nodes.chain(later).map(|node| unquoted(node, line)).collect();
        let (layers, inner) = wrappers::unwrap(words);
        let program = layers.last().and_then(|words| words.first());
        self.is_partly_unknown |= program.is_some_and(|program| program.contains(['$', '`']))
            || layers.iter().flatten().any(|word| wrappers::changes_programs(word));
        let script = match inner {
            InnerScript::Nothing => None,
            InnerScript::OutOfReach => {
                self.is_too_intricate = true;
                None
            }
            InnerScript::Script(script) => Some(script),
            InnerScript::Input => {
                let mut inputs = redirections.into_iter().chain(children(command, "redirect"));
                inputs.find_map(|redirection| inline_input(redirection, line))
            }
        };
        match script {
            Some(script) => {
                self.steps.push(Step::Interpreter(layers));
                self.add(&script, depth + 1);
            }
            None => self.steps.push(Step::Command(layers)),
        }
    }

    fn add_redirection(&mut self, node: Node<'_>, line: &str) {
        let Some(target) = node.child_by_field_name("destination") else { return };
        let operator = line.get(node.start_byte()..target.start_byte()).unwrap_or_default().trim();
        let file = unquoted(target, line);
        let is_descriptor =
            operator.ends_with('&') && file.chars().all(|c| c.is_ascii_digit() || c == '-');
        if !is_descriptor && !["/dev/null", "/dev/stdout", "/dev/stderr"].contains(&&*file) {
            self.steps.push(if operator.contains('>') {
                Step::WritesTo(file)
            } else {
                Step::ReadsFrom(file)
            });
        }
    }
}

/// The text of a here-document or a here-string.
fn inline_input(redirection: Node<'_>, line: &str) -> Option<String> {
    let mut cursor = redirection.walk();
    let mut parts = redirection.named_children(&mut cursor);
    match redirection.kind() {
        "herestring_redirect" => parts.last().map(|word| unquoted(word, line)),
        _ => parts.find(|part| part.kind() == "heredoc_body").map(|body| text(body, line).into()),
    }
}

fn children<'a>(node: Node<'a>, field: &str) -> Vec<Node<'a>> {
    node.children_by_field_name(field, &mut node.walk()).collect()
}

fn text<'a>(node: Node<'_>, line: &'a str) -> &'a str {
    line.get(node.byte_range()).unwrap_or_default()
}

/// Expansions stay as they are written.
fn unquoted(word: Node<'_>, line: &str) -> String {
    let written = text(word, line);
    let written =
        written.strip_prefix('$').filter(|rest| rest.starts_with('\'')).unwrap_or(written);
    shlex::split(written).map_or_else(|| written.into(), |pieces| pieces.join(" "))
}
