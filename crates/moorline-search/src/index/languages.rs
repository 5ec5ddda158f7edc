//! The grammars, and what counts as a definition in each. Every other identifier is a reference.

use std::{path::Path, sync::LazyLock};

use tree_sitter_tags::{Error, TagsConfiguration};

use crate::SearchError;

/// Compiled when the first file of its language is met.
type Grammar = LazyLock<Result<TagsConfiguration, Error>>;

static LANGUAGES: [(&[&str], Grammar); 6] = [
    (&["rs"], Grammar::new(|| TagsConfiguration::new(tree_sitter_rust::LANGUAGE.into(), RUST, ""))),
    (&["go"], Grammar::new(|| TagsConfiguration::new(tree_sitter_go::LANGUAGE.into(), GO, ""))),
    (
        &["py", "pyi"],
        Grammar::new(|| TagsConfiguration::new(tree_sitter_python::LANGUAGE.into(), PYTHON, "")),
    ),
    (
        &["js", "jsx", "mjs", "cjs"],
        Grammar::new(|| {
            let query = [JAVASCRIPT_ONLY, SCRIPT].concat();
            TagsConfiguration::new(tree_sitter_javascript::LANGUAGE.into(), &query, "")
        }),
    ),
    (
        &["ts", "mts", "cts"],
        Grammar::new(|| {
            let query = [TYPESCRIPT_ONLY, SCRIPT, TYPE_NAMES].concat();
            TagsConfiguration::new(tree_sitter_typescript::LANGUAGE_TYPESCRIPT.into(), &query, "")
        }),
    ),
    (
        &["tsx"],
        Grammar::new(|| {
            let query = [TYPESCRIPT_ONLY, SCRIPT, TYPE_NAMES].concat();
            TagsConfiguration::new(tree_sitter_typescript::LANGUAGE_TSX.into(), &query, "")
        }),
    ),
];

pub(super) fn extensions() -> Vec<String> {
    LANGUAGES.iter().flat_map(|(extensions, _)| *extensions).map(|&e| e.into()).collect()
}

pub(super) fn grammar(path: &Path) -> Result<Option<&'static TagsConfiguration>, SearchError> {
    let extension = path.extension().and_then(|extension| extension.to_str()).unwrap_or_default();
    let language = LANGUAGES.iter().find(|(extensions, _)| extensions.contains(&extension));
    let grammar = language.map(|(_, grammar)| grammar.as_ref()).transpose();
    grammar.map_err(|error| SearchError::Grammar(error.to_string()))
}

// Of two patterns that capture one name, the earlier wins.

const RUST: &str = "
(impl_item body: (declaration_list (function_item name: (_) @name @definition.method)))
(trait_item body: (declaration_list (function_item name: (_) @name @definition.method)))
(trait_item body: (declaration_list (function_signature_item name: (_) @name @definition.method)))
(function_item name: (_) @name @definition.function)
(function_signature_item name: (_) @name @definition.function)
(struct_item name: (_) @name @definition.struct)
(union_item name: (_) @name @definition.union)
(enum_item name: (_) @name @definition.enum)
(enum_variant name: (_) @name @definition.variant)
(field_declaration name: (_) @name @definition.field)
(trait_item name: (_) @name @definition.trait)
(type_item name: (_) @name @definition.type)
(associated_type name: (_) @name @definition.type)
(const_item name: (_) @name @definition.constant)
(static_item name: (_) @name @definition.variable)
(mod_item name: (_) @name @definition.module)
(macro_definition name: (_) @name @definition.macro)
[(identifier) (type_identifier) (field_identifier) (shorthand_field_identifier)]
  @name @reference.reference
";

const GO: &str = "
(function_declaration name: (_) @name @definition.function)
(method_declaration name: (_) @name @definition.method)
(method_elem name: (_) @name @definition.method)
(type_spec name: (_) @name @definition.type)
(type_alias name: (_) @name @definition.type)
(field_declaration name: (field_identifier) @name @definition.field)
(const_spec name: (identifier) @name @definition.constant)
(source_file (var_declaration (var_spec name: (identifier) @name @definition.variable)))
(source_file
  (var_declaration (var_spec_list (var_spec name: (identifier) @name @definition.variable))))
[(identifier) (type_identifier) (field_identifier) (package_identifier)] @name @reference.reference
";

const PYTHON: &str = "
(class_definition body: (block (function_definition name: (_) @name @definition.method)))
(class_definition
  body: (block (decorated_definition (function_definition name: (_) @name @definition.method))))
(class_definition
  body: (block (expression_statement (assignment left: (identifier) @name @definition.field))))
(function_definition name: (_) @name @definition.function)
(class_definition name: (_) @name @definition.class)
(module (expression_statement (assignment left: (identifier) @name @definition.variable)))
(identifier) @name @reference.reference
";

const JAVASCRIPT_ONLY: &str = "
(field_definition property: (_) @name @definition.field)
";

const TYPESCRIPT_ONLY: &str = "
(function_signature name: (_) @name @definition.function)
(method_signature name: (_) @name @definition.method)
(abstract_method_signature name: (_) @name @definition.method)
(abstract_class_declaration name: (_) @name @definition.class)
(interface_declaration name: (_) @name @definition.interface)
(type_alias_declaration name: (_) @name @definition.type)
(enum_declaration name: (_) @name @definition.enum)
(internal_module name: (identifier) @name @definition.module)
(public_field_definition name: (_) @name @definition.field)
(property_signature name: (_) @name @definition.field)
";

const TYPE_NAMES: &str = "(type_identifier) @name @reference.reference";

const SCRIPT: &str = "
(function_declaration name: (_) @name @definition.function)
(generator_function_declaration name: (_) @name @definition.function)
(class_declaration name: (_) @name @definition.class)
(method_definition name: (_) @name @definition.method)
(variable_declarator
  name: (identifier) @name @definition.function value: [(arrow_function) (function_expression)])
(pair
  key: (property_identifier) @name @definition.method
  value: [(arrow_function) (function_expression)])
(assignment_expression
  left: (member_expression property: (_) @name @definition.function)
  right: [(arrow_function) (function_expression)])
(program (_ (variable_declarator name: (identifier) @name @definition.variable)))
(export_statement (_ (variable_declarator name: (identifier) @name @definition.variable)))
[
  (identifier) (property_identifier) (private_property_identifier)
  (shorthand_property_identifier) (shorthand_property_identifier_pattern)
] @name @reference.reference
";
