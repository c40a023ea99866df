//! Mends a pattern for llguidance's JSON strings.

use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{Ast, Span, Visitor, visit};
use serde_json::Value;

use super::walk;

/// llguidance lets `\"` and `\\` stand for any class that has all control characters, even for
/// `[^"]`. So each class in the schema's patterns gives up NUL.
pub fn with_exact_patterns(mut schema: Value) -> Value {
    walk::visit(&mut schema, &mut |part| {
        let Some(Value::String(pattern)) = part.get_mut("pattern") else { return };
        let Ok(ast) = Parser::new().parse(pattern) else { return };
        let Ok(classes) = visit(&ast, NegatedClasses::default());
        for Span { start, end } in classes.into_iter().rev() {
            pattern.insert_str(end.offset, r"--\x00]");
            pattern.insert(start.offset, '[');
        }
    });
    schema
}

#[derive(Default)]
struct NegatedClasses(Vec<Span>);

impl Visitor for NegatedClasses {
    type Output = Vec<Span>;
    type Err = std::convert::Infallible;

    fn visit_pre(&mut self, ast: &Ast) -> Result<(), Self::Err> {
        if let Ast::ClassBracketed(class) = ast
            && class.negated
        {
            self.0.push(class.span);
        }
        Ok(())
    }

    fn finish(self) -> Result<Vec<Span>, Self::Err> {
        Ok(self.0)
    }
}
