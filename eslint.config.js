import js from "@eslint/js";

// TypeScript already checks that every name is defined, and knows the browser's.
export default [js.configs.recommended, { rules: { "no-undef": "off" } }];
