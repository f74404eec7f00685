"""The public class, and the ops behind it: they apply the rules to a store."""
