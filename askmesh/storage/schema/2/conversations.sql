-- When each named conversation last grew, or saved a file. Its records are in `shelves`.
CREATE TABLE conversations (name TEXT PRIMARY KEY, used_at INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX conversations_by_use ON conversations (used_at);
INSERT INTO conversations SELECT key, strftime('%s') FROM shelves WHERE shelf = 'conversations';
-- A trigger's END shares a line with its body, since a semicolon that ends a line ends a statement.
CREATE TRIGGER conversations_forget_packs AFTER DELETE ON conversations BEGIN
    DELETE FROM conversation_packs WHERE conversation = old.name; END;
CREATE TRIGGER conversations_use AFTER INSERT ON shelves
WHEN new.shelf IN ('conversations', 'saved_files') BEGIN
    INSERT INTO conversations VALUES (new.key, strftime('%s'))
    ON CONFLICT DO UPDATE SET used_at = excluded.used_at; END;
CREATE TRIGGER conversations_forget AFTER DELETE ON conversations BEGIN
    DELETE FROM shelves WHERE key = old.name
    AND shelf IN ('conversations', 'conversation_origins', 'saved_files'); END;
